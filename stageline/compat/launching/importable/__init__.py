"""This folder is on the path of child processes. Importing one of its files installs the adapters there too."""

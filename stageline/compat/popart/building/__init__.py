"""The parts of the builder: its opsets, annotations, types and storage."""

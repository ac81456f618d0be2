import pytest


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    from tasks import small_models  # it imports transformers, which the oldest dependencies cannot run

    folder = tmp_path_factory.mktemp("encoder")
    small_models.bert(folder)
    return folder

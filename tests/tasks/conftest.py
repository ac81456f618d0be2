import pytest
from tasks import small_models


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    small_models.bert(folder)
    return folder

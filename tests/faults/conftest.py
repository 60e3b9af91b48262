import pytest

from tests.support.service import Nextpick
from tests.support.synthetic_data import write_clustered_events


@pytest.fixture
def create_trained_shop(tmp_path):
    """Return a function that creates an installation with a fast personalised model."""

    def create_trained_shop(**settings):
        shop = Nextpick(tmp_path, **settings)
        shop.run_command("import", write_clustered_events(tmp_path / "log.csv"))
        shop.run_command("train", "--model", "item-knn")
        return shop

    return create_trained_shop

"""The commands' description of how feedback is interpreted."""

from tests.support.service import Nextpick
from tests.training.test_feedback_logs import SAMPLES


def test_import_and_train_print_the_interpretation(tmp_path):
    expected = "signed, from -3 to 3: above 0 is positive. 72.0% of events are positive."
    nextpick = Nextpick(tmp_path)
    assert expected in nextpick.run_command("import", SAMPLES / "signed-strength.csv").stderr
    assert expected in nextpick.run_command("train", "--model", "popular").stderr

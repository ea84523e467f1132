"""What each start of a run says, and what it adds to the folder."""

from tests.support import toy
from trainer import Config, train

FLAGS = toy("plain", "plain_data", xla="off", steps=4)


def test_a_change_of_reduce_dtype_on_a_resume_is_told(tmp_path, capsys):
    def warnings(step, **flags):
        train(Config(**FLAGS, towers=2, run_dir=tmp_path, stop_after=step, **flags))
        return capsys.readouterr().err

    half = {"strategy": "replicated", "reduce_dtype": "float16"}
    assert "--reduce_dtype" not in warnings(1, **half) + warnings(2, **half)
    assert "--reduce_dtype was float16 at the last start and is not set now" in warnings(3)

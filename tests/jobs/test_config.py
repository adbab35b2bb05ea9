import pytest

from gigamil.data.errors import InputError
from gigamil.jobs.config import load_config

LEAST = "output: out\ncohort: {table: t.csv, slides: s}\ntask: {type: classification}\n"


@pytest.fixture
def load(tmp_path):
    def load(text=LEAST, *overrides):
        (tmp_path / "c.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_config(tmp_path / "c.yaml", overrides)

    return load


def test_paths_start_at_the_file_and_overrides_reach_everywhere(load, tmp_path):
    config = load(
        LEAST + "models: [dgr_mil]\nweak:\n", "models.0.width=64", "train.learning_rate=1e-3"
    )
    assert config.cohort.table == tmp_path / "t.csv"
    assert (config.models[0].width, config.train.learning_rate) == (64, 0.001)
    args = load(LEAST, "encoder.args={init_values: 1e-5, dynamic_img_size: True, act_layer: SiLU}")
    assert list(args.encoder.args.values()) == [1e-5, True, "SiLU"]


@pytest.mark.parametrize("label", ["yes", "010", "1.10", "2020-01-01"])
def test_a_label_stays_the_text_that_was_typed(load, label):
    assert load(LEAST, f"task.positive={label}").task.positive == label


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_notepad_saves_it(load, encoding):
    assert load(LEAST.replace("\n", "\r\n").encode(encoding)) == load(LEAST)


@pytest.mark.parametrize(
    ("extra", "override", "message"),
    [
        ("tilling: {}", "name=a", "unknown key 'tilling' .did you mean 'tiling'"),
        ("", "train.epoch=3", "train: unknown key 'epoch' .did you mean 'epochs'"),
        ("", "models=[todmil]", "did you mean 'tod_mil'"),
        ("", "models=[{name: tod_mil, layer: 2}]", "did you mean 'layers'"),
        ("", "models=[dgr_mil, dgr_mil]", "give each its own id"),
        ("", "models=[{name: dgr_mil, id: ../x}]", "models.0.id"),
        ("", "tiling.mpp=0,5", "tiling.mpp: should be a valid number.*'0,5'"),
        ("", "task.type=regression", "classification or survival"),
        ("", "cohort.features=f", "one of 'slides' and 'features'"),
        ("", "weak={patches: p, positive: a}", "give 'mpp'"),
        ("", "epochs", "KEY=VALUE"),
        ("", "output.x=1", "no such place"),
        ("output: again", "name=a", "line 4: 'output' is set twice"),
        ("cv: [", "name=a", "line 4"),
    ],
)
def test_mistakes_are_named(load, extra, override, message):
    with pytest.raises(InputError, match=message):
        load(LEAST + extra, override)

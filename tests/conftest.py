import pytest
import torch
from tiny import make_model, write_prompts

from common.engine.loading import Source, load


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Tiny models only lose time to a second thread."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A tiny random model of a family, saved with its tokenizer."""
    root = tmp_path_factory.mktemp("models")

    def folder(family="gpt2"):
        if not (root / family).exists():
            make_model(family, root / family)
        return str(root / family)

    return folder


@pytest.fixture(scope="session")
def model_of(folder_of):
    loaded = {}

    def model(family="gpt2", float32=True):
        if (family, float32) not in loaded:
            with load(Source(folder_of(family), float32=float32), "cpu") as loaded[family, float32]:
                pass
        return loaded[family, float32]

    return model


@pytest.fixture(scope="session")
def prompts_csv(tmp_path_factory, folder_of):
    """Prompts whose correct answers the tiny GPT-2 prefers."""
    return str(write_prompts(folder_of(), tmp_path_factory.mktemp("prompts") / "toy.csv"))


@pytest.fixture
def toy(folder_of, prompts_csv, tmp_path):
    """Keywords for a miniature run."""
    return {
        "model": folder_of(),
        "tasks": [prompts_csv],
        "out": tmp_path / "results",
        "device": "cpu",
        "no_report": True,
    }

import json
import shutil
import warnings

import pytest
import torch
from torch import nn

from ffnserve_export.exporter import export_checkpoint
from ffnserve_export.sources import open_source
from ffnserve_models.readers.choice import reader_for
from ffnserve_models.readers.sources.files import Files
from tests.support import computed, hosted, randomised, row_error, rows


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with warnings.catch_warnings(action="ignore"):
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer import modules

        pooling = modules.Pooling(384, ("cls", "mean"))
        dense = [modules.Dense(768, 12), modules.Dense(12, 6, False, nn.GELU(), use_residual=True)]
        transformer = modules.Transformer("sentence-transformers/all-MiniLM-L6-v2")
        model = SentenceTransformer(
            modules=[transformer, pooling, modules.Normalize(), *map(randomised, dense), modules.Normalize()]
        )
        model.save(str(folder := tmp_path_factory.mktemp("encoder")), create_model_card=False)
    return folder, model


def by_the_library(module, x):
    with torch.no_grad():
        return module({"sentence_embedding": torch.tensor(x)})["sentence_embedding"].numpy()


@pytest.mark.parametrize(
    ("name", "width"), [("2_Normalize", 768), ("3_Dense", 768), ("4_Dense", 12), ("5_Normalize", 6)]
)
def test_each_module_of_a_head_computes_what_the_library_does(saved, name, width):
    folder, model = saved
    head, x = reader_for(Files(str(folder), name)).read("0"), rows(5, width)
    assert head.d_in == width
    assert row_error(computed(head, x), by_the_library(model[int(name[0])], x)) < 1e-5


@pytest.mark.parametrize(("name", "width"), [("4_Dense", 12), ("5_Normalize", 6)])
def test_it_is_served(saved, tmp_path, name, width):
    (folder, model), x = saved, rows(5, width)
    export_checkpoint(Files(str(folder / name)), tmp_path / "m")
    with hosted(tmp_path / "m") as server:
        assert row_error(server.transform("m", x), by_the_library(model[int(name[0])], x)) < 1e-5


def test_on_the_hub_a_normalize_module_has_no_folder_and_the_whole_model_tells_of_it(tmp_path):
    assert reader_for(Files("sentence-transformers/all-MiniLM-L6-v2", "2_Normalize")).read("0").d_in == 384
    with pytest.warns(UserWarning, match="has a head, 2_Normalize.*--subfolder 2_Normalize"):
        open_source("sentence-transformers/all-MiniLM-L6-v2").export(tmp_path / "m", "0", "fp32")


@pytest.mark.parametrize(("key", "value"), [("activation_function", "os.abort"), ("scale", 2)])
def test_an_unknown_setting_or_activation_is_refused(saved, tmp_path, key, value):
    path = shutil.copytree(saved[0] / "3_Dense", tmp_path / "dense") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(ValueError, match=key):
        reader_for(Files(str(path.parent)))

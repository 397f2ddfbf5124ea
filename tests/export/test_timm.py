import subprocess
import sys

import numpy as np
import pytest

from ffnserve_export.exporter import export_checkpoint
from ffnserve_models.readers.sources.files import Files
from tests.support import NPY, ROOT, hosted, npy, row_error, rows

# timm imports torchvision, which its gMLP does not use and which does not work beside a CPU-only torch.
SAVE = """
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

class StandIn:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.startswith("torchvision") else None
    def create_module(self, spec):
        return MagicMock(FrozenBatchNorm2d=type("A", (), {}), RandomCrop=object, __path__=[])
    def exec_module(self, module):
        pass

from tests.support import computed, randomised, rows
import numpy as np, torch
sys.meta_path.insert(0, StandIn())
import timm
model = randomised(timm.create_model("gmlp_s16_224"))
timm.models.save_for_hf(model, sys.argv[1], safe_serialization=True)
x = rows(2, 196, 256) / 100  # small, so that a wrong epsilon shows
np.savez(sys.argv[1] + "/answers", x=x, first=computed(model.blocks[0], x), all=computed(model.blocks, x))
model.stem = torch.nn.Identity()
np.save(sys.argv[1] + "/logits", computed(model, x))
"""


def test_a_gmlp_s_saved_by_timm_matches_it(tmp_path):
    subprocess.run([sys.executable, "-c", SAVE, tmp_path], check=True, cwd=ROOT)
    export_checkpoint(Files(str(tmp_path)), tmp_path / "m")
    with pytest.raises(ValueError, match="no output 'probabilities'; it has logits and pre_logits"):
        export_checkpoint(Files(str(tmp_path)), tmp_path / "whole", output="probabilities")
    export_checkpoint(Files(str(tmp_path)), tmp_path / "whole", output="logits")
    with hosted(tmp_path / "m", tmp_path / "whole") as server, np.load(tmp_path / "answers.npz") as answers:
        assert row_error(server.transform("whole", answers["x"]), np.load(tmp_path / "logits.npy")) < 1e-5
        paths = "m", "whole", "whole/layers/29", "whole/layers/30"
        assert [server.get(f"/v1/models/{path}").json()["pooled"] for path in paths] == [False, True, False, True]
        assert row_error(server.transform("m", answers["x"], layer=0), answers["first"]) < 1e-5
        assert row_error(server.transform("m", answers["x"]), answers["all"]) < 1e-5
        server.post("/v1/models/m/transform", npy(rows(195, 256)), NPY).refused(422, "wrong_length", "exactly 196")

"""Small adapters, as PEFT saves and runs them."""

import json

import peft
import torch
import transformers

from ffnserve_models.readers.sources.files import Files
from tests.judges import observe, sample_inputs, small_config
from tests.support import computed, randomised, row_error

FFN = ["gate_proj", "up_proj", "down_proj"]


def adapted(folder, model_type="llama", settings=None, **options):
    """Saves `base` and `adapter`, and gives the model as PEFT runs it, with nothing merged."""
    auto = transformers.AutoModel if model_type in ("bert", "vit") else transformers.AutoModelForCausalLM
    randomised(auto.from_config(small_config(model_type, **settings or {}))).save_pretrained(folder / "base")
    return adapt(auto.from_pretrained(folder / "base"), folder, **options)


def adapt(base, folder, **options):
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": FFN} | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1)) * 0.2
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return model.eval().get_base_model()


def assert_reads_as(reader, model):
    for (layer, part), (x, y) in observe(model, **sample_inputs(model)).items():
        block = reader.read(layer)
        assert row_error(computed(block if part == "block" else block.mlp, x), y) < 1e-5


def change_config(folder, **changes):
    path = folder / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return Files(str(path.parent))


def save_merged(folder, target):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    peft.PeftModel.from_pretrained(base, folder / "adapter").merge_and_unload().save_pretrained(target)

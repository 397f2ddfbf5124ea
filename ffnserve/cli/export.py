"""Export a checkpoint's FFN layers, or a .onnx or .pt2 file, to a model folder."""

from ..extras import require
from .parser import Parser, path


def run(parser: Parser, arguments: list[str]) -> None:
    from ffnserve_ir.weight_formats import FORMATS

    sources = (
        "a checkpoint or a LoRA adapter (a folder, a Hugging Face id or ID@REVISION), a .gguf file or ID:VARIANT, "
        "or a .onnx or .pt2 file"
    )
    parser.add_argument("source", metavar="SOURCE", help=sources)
    parser.add_argument("--out", required=True, type=path, metavar="REPO/NAME", help="the model's folder")
    parser.add_argument("--layers", metavar="L", help="only these layers, such as 0,3-5 or encoder.0-5")
    parser.add_argument("--precision", choices=FORMATS, default="fp32")
    parser.add_argument("--subfolder", metavar="F", help="where the checkpoint is within SOURCE")
    parser.add_argument("--adapter", metavar="LORA", help="a LoRA adapter's folder or Hugging Face id")
    scale = "an SAELens coder's norm_scaling_factor, if it is not folded in"
    parser.add_argument("--input-scale", type=float, metavar="F", help=scale)
    output = "the name or index of a file's output, or logits or pre_logits for timm's gMLP"
    parser.add_argument("--output", metavar="NAME", help=output)
    parser.add_argument("--max-len", type=int, metavar="N", help="the most tokens, for a file that mixes any number")
    parser.add_argument("--vocab", action="store_true", help="keep what tells the tokens that each neuron promotes")
    parser.add_argument("--force", action="store_true", help="replace a model that is already there")
    options = parser.options(arguments)
    require("exporting", "cpu", "export")
    from ffnserve_export.sources import open_source

    choices = options.subfolder, options.adapter, options.input_scale, options.output, options.max_len
    source = open_source(options.source, *choices)
    manifest = source.export(options.out, options.layers, options.precision, options.force, options.vocab)
    size = sum((options.out / name).stat().st_size for name in manifest.files())
    error = manifest.measured_error
    print(f"{options.out}: {len(manifest.layers)} layers in {manifest.precision}, {size / 1e6:.1f} MB")
    print(f"relative error of a row: median {error.median:.1e}, max {error.max:.1e} (on {error.verified_on})")
    print(f"the stored answers came from {error.against}")

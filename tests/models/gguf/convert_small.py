"""Runs llama.cpp's converter on small checkpoints that have no tokenizer: convert_small.py LLAMA_CPP FOLDER..."""

import re
import runpy
import sys
import traceback
from pathlib import Path

source, *folders = map(Path, sys.argv[1:])
sys.path[:1] = [str(source), str(source / "gguf-py")]
import conversion  # noqa: E402

conversion.load_all_models()
classes = {*conversion.ModelBase._model_classes[conversion.ModelType.TEXT].values()}
for each in classes:
    each.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
for folder in folders:
    sys.argv = ["", str(folder), "--outtype", "f32", "--outfile", str(folder / "model.gguf")]
    if re.search('"qwen3_(next|5)', (folder / "config.json").read_text()):  # It expects a layer for further tokens.
        sys.argv.append("--no-mtp")
    try:
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
    except (Exception, SystemExit):
        (folder / "error.txt").write_text(traceback.format_exc())

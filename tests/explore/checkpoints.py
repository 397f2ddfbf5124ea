"""Small causal language models with a tokenizer, and Explorers of them."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ffnserve import sources
from ffnserve.explore.loading import open_explorer
from ffnserve_models.readers.families.table import WRAPPERS
from tests.judges import small_config
from tests.support import randomised

SENTENCE = "Michael Jordan plays the sport of"
LETTERS = "a cab, a bad face"


def save_small(folder, model_type, **settings):
    """Its tokens are single letters. Like SentencePiece's, its tokenizer drops a space at the start of a text."""
    auto = transformers.AutoModelForImageTextToText if model_type in WRAPPERS else transformers.AutoModelForCausalLM
    randomised(auto.from_config(small_config(model_type, **settings))).save_pretrained(folder)
    vocabulary = {
        token: number for number, token in enumerate(["<unk>", "</s>", *"▁abcdefghijklmnopqrstuvwxyz.,'\"\\"])
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@contextmanager
def explored(source, export=sources._export):
    """The export runs in this process, which has imported torch already."""
    with ExitStack() as stack:
        with mock.patch.object(sources, "_in_child", export):
            explorer = stack.enter_context(open_explorer(str(source)))
        yield explorer

"""Small tokenizers of the kinds that published models have, saved as files without transformers."""

import json

import tiny
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

SPECIAL = ["<unk>", "<s>", "</s>", "<turn>", "<call>", "<done>", "<halt>"]
UNK, BOS, EOS, TURN, CALL, DONE, HALT = range(len(SPECIAL))


def byte_level(around="$A"):
    """Byte-level BPE. `around` is what it puts around a text, such as "<s> $A"."""
    core = tokenizers.Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=290, initial_alphabet=alphabet, special_tokens=SPECIAL, show_progress=False
    )
    core.train_from_iterator([tiny.text(500)], trainer)
    return _with_template(core, around)


def sentencepiece(scheme="first", around="<s> $A"):
    """SentencePiece's BPE, which adds a space by a Metaspace `scheme`; or, if that is None, by a normalizer."""
    draft = tokenizers.Tokenizer(models.BPE())
    draft.pre_tokenizer = pre_tokenizers.Metaspace()
    draft.train_from_iterator([tiny.text(500)], trainers.BpeTrainer(vocab_size=34, show_progress=False))
    learnt = json.loads(draft.to_str())["model"]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocabulary, merges = {piece: number for number, piece in enumerate(pieces)}, list(map(tuple, learnt["merges"]))
    core = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    core.add_special_tokens(SPECIAL)
    if scheme:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        core.normalizer = tokenizers.normalizers.Sequence(steps)
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    return _with_template(core, around)


def _with_template(core, around):
    core.post_processor = processors.TemplateProcessing(around, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    return core


def save(folder, core, model_type="llama", **settings):
    """Writes the tokenizer, with `settings` in its tokenizer_config.json, and a config if there is none."""
    folder.mkdir(exist_ok=True)
    core.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder

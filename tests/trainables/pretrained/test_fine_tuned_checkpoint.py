import sys
import types

import torch

from avsweep.trainables.pretrained.checkpoint import read_weights


def test_sentencepiece_tokenizer_beside_the_weights_is_skipped(tmp_path, monkeypatch):
    def define_class(module_name, name, members):
        module = types.ModuleType(module_name)
        setattr(module, name, type(name, (), {"__module__": module_name} | members))
        patch.setitem(sys.modules, module_name, module)
        return getattr(module, name)

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fairseq", types.ModuleType("fairseq"))
        state = {"__getstate__": lambda _: b"\x00\xffmodel"}
        processor = define_class("sentencepiece", "SentencePieceProcessor", state)
        tokenizer = define_class(
            "fairseq.data.encoders.sentencepiece_bpe", "SentencepieceBPE", {}
        )()
        tokenizer.sp = processor()
        saved = {"model": {"weight": torch.ones(2)}, "task_state": {"s2s_tokenizer": tokenizer}}
        torch.save(saved, tmp_path / "fine-tuned.pt")
    assert read_weights(tmp_path / "fine-tuned.pt")["weight"].tolist() == [1, 1]

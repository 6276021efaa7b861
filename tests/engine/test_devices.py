"""Devices that are not here, as far as a CPU can stand in for them."""

import pytest
import tiny
import torch
import transformers as hf
from tiny import PROMPTS
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import tl_window as tw

N = tw.Neuron(1, 7)


class Placed(Exception):
    """Carries where a model was about to go."""


def placement(monkeypatch, folder, accelerator, device=None):
    def from_pretrained(name, *, device_map, **options):
        raise Placed(device_map or "cpu")

    monkeypatch.setattr(hf.AutoModelForCausalLM, "from_pretrained", from_pretrained)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(accelerator))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: accelerator == "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    for name in ("is_available", "is_built"):
        monkeypatch.setattr(torch.backends.mps, name, lambda: accelerator == "mps")
    monkeypatch.setattr(torch.mps, "is_available", lambda: accelerator == "mps")
    with pytest.raises(Placed) as placed:
        tw.load(folder, device)
    return str(placed.value)


def test_a_macs_gpu_is_used_only_when_asked_for(monkeypatch, planted_folder):
    monkeypatch.delenv("TRANSFORMERLENS_ALLOW_MPS", raising=False)
    assert [placement(monkeypatch, planted_folder, "mps", asked) for asked in (None, "mps")] == ["cpu", "mps"]
    monkeypatch.setenv("TRANSFORMERLENS_ALLOW_MPS", "1")
    assert placement(monkeypatch, planted_folder, "mps") == "mps"


def test_under_torchrun_each_process_takes_its_own_gpu(monkeypatch, planted_folder):
    monkeypatch.setenv("LOCAL_RANK", "2")
    found = [placement(monkeypatch, planted_folder, "cuda", asked) for asked in (None, "cuda", "cuda:1")]
    assert found == ["cuda:2", "cuda:2", "cuda:1"]
    with pytest.raises(ValueError, match="no cuda:4: this machine has 4"):
        tw.load(planted_folder, "cuda:4")


class Spy(TorchFunctionMode):
    """Calls `see` before each torch function."""

    def __init__(self, see):
        super().__init__()
        self.see = see

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.see(func.__name__, kwargs or {})
        return func(*args, **(kwargs or {}))


def test_no_copy_goes_unawaited_except_to_cuda(llama):
    subject, unawaited = tw.calibrate(tiny.bridge(llama.plain, device="cpu"), PROMPTS), []
    with Spy(lambda name, options: name == "to" and unawaited.append(options.get("non_blocking", False))):
        tw.generate(subject, PROMPTS, tw.Dose(N, 0.5), 3)
    assert unawaited and not any(unawaited)


def test_attention_never_goes_to_cudnn(llama):
    allowed = []
    with Spy(lambda name, _: "dot_product" in name and allowed.append(torch.backends.cuda.cudnn_sdp_enabled())):
        tw.generate(llama.subject, PROMPTS, tw.Dose(N, 0.5), 2)
    assert allowed and not any(allowed) and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    "said",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 1073741824 bytes.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory (MPS allocated: 17.9 GB, max allowed: 18.1 GB).",
        "Invalid buffer size: 14.50 GiB",
    ],
    ids=["windows", "cublas", "mps", "metal"],
)
def test_each_platforms_lack_of_memory_halves_the_batch(own, said):
    def scarce(resid, hook):
        if len(resid) > 2:
            raise RuntimeError(said)

    expected = tw.generate(own, PROMPTS, [], 3)
    with own.model.hooks(fwd_hooks=[("blocks.1.hook_resid_pre", scarce)]):
        assert tw.generate(own, PROMPTS, [], 3) == expected


class LittleMemory(TorchDispatchMode):
    """Has no room for a new tensor of more than `most` bytes."""

    def __init__(self, most):
        super().__init__()
        self.most = most
        self.refused = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        made = func(*args, **(kwargs or {}))
        if isinstance(made, torch.Tensor) and not func.is_view and not made.is_meta and made.nbytes > self.most:
            self.refused += 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        return made


def test_a_bf16_model_runs_with_no_room_for_its_unembedding_in_fp32(tmp_path):
    plain = tiny.plain("wide_vocabulary").bfloat16()
    model, behavior = tiny.bridge(plain), tw.Behavior("a", margin=tw.Margin("y", "n"), horizon=2)
    with LittleMemory(most=4 * plain.lm_head.weight.numel() - 1) as memory:
        subject = tw.calibrate(model, ["a"])
        tw.sweep(subject, N, behavior, 0.5, gate="paper", out=tmp_path)
        alpha = tw.attribute(subject, behavior, N).to_frame().alpha[0]
    assert (subject.route, memory.refused) == ("fast", 0)
    exact = tw.attribute(tw.calibrate(tiny.bridge(plain.float()), ["a"]), behavior, N).to_frame().alpha[0]
    assert alpha == pytest.approx(exact, rel=1e-3)


def test_logits_count_toward_the_memory_limit():
    plain = tiny.plain("gemma2")  # it caps its logits, so they are made whole, as on a GPU
    plain.resize_token_embeddings(50_000, mean_resizing=False)
    subject = tw.calibrate(tiny.bridge(plain), ["a"], memory=8e6)
    with LittleMemory(most=8e6) as memory:
        tw.generate(subject, [str(number) for number in range(100)], [], 2)
    assert (subject.route, memory.refused) == ("fast", 0)

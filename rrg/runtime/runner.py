"""The encoder and decoder graphs under onnxruntime. Their tensors stay on the device; only candidates come back."""

import ctypes
import io
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rrg.core.errors import UserError, first_line, log
from rrg.core.search import Hypothesis, beam_search
from rrg.core.threads import cores
from rrg.runtime.exported import DECODER, ENCODER, FINDINGS_OUTPUTS, read_description

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it as it is imported
try:
    import onnxruntime as ort
except ImportError as error:
    raise UserError(f"onnxruntime does not load ({first_line(error)}); install mpo-rrg[cpu] or mpo-rrg[gpu]") from error
ort.disable_telemetry_events()
ort.set_default_logger_severity(4)  # failures arrive as exceptions, and are reported in one line

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
DRIVER = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
SEEN = (*FINDINGS_OUTPUTS, "maps")  # the encoder's outputs that are for the host, and not for the decoder
MAX_ROWS = 384  # beams decoded at once, which bounds the cache


def open_session(path: Path, device: str, threads: int | None = None, spin: bool = False) -> ort.InferenceSession:
    """`spin` is for a decoder on a CPU: the session's threads wait actively between its steps."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or cores()
    options.add_session_config_entry("session.force_spinning_stop", str(int(not spin)))
    options.enable_mem_pattern = not spin  # the shapes change at every step, so planning the memory does not pay
    # TF32 moves log-probabilities by enough to change reports.
    providers = [(CUDA, {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}), CPU] if device == "cuda" else [CPU]
    try:
        session = ort.InferenceSession(str(path), options, providers, enable_fallback=False)
    except Exception as error:  # onnxruntime's exceptions share no base class
        raise UserError(f"onnxruntime cannot open {path} on {device}: {first_line(error)}") from error
    session.disable_fallback()  # onnxruntime 1.22 ignores the argument above
    if device == "cuda" and CUDA not in session.get_providers():
        raise UserError("its CUDA provider is listed, but the driver, CUDA or cuDNN does not load")
    return session


def _open_on_cuda(path: Path, threads: int | None) -> ort.InferenceSession:
    if CUDA not in ort.get_available_providers():
        raise UserError("this build of onnxruntime has no CUDA provider; that is in mpo-rrg[gpu]")
    try:  # first, because loading CUDA's libraries only to fail costs a second and hundreds of megabytes
        ctypes.CDLL(DRIVER)
    except OSError:
        raise UserError("there is no NVIDIA driver") from None
    with redirect_stdout(io.StringIO()):  # onnxruntime prints what it cannot find
        ort.preload_dlls()
        return open_session(path, "cuda", threads)


@dataclass(frozen=True)
class Reading:
    """What the model makes of one study. The optional fields need an export with --findings or --maps."""

    hypotheses: list[Hypothesis]  # one for each preference
    findings: tuple[float, ...] | None = None  # the probabilities of Description.observations
    unfamiliarity: float | None = None
    maps: np.ndarray | None = None  # log-odds [observations, side, side] over the first view's pixels
    calls: np.ndarray | None = None  # [preferences, observations], each UNLIKELY to LIKELY, if it has a phrasebook


class Runner:
    """Holds no state of a search, so that threads can share it."""

    def __init__(self, folder: Path, device: str, threads: int | None = None) -> None:
        if device not in ("auto", "cpu", "cuda"):
            raise UserError(f"the device is auto, cpu or cuda, not {device!r}")
        if device != "cpu" and read_description(folder).precision == "int8":  # CUDA lacks its matrix product
            if device == "cuda":
                log.warning("an int8 model goes back to the CPU many times in each step; export fp16 for CUDA")
            else:
                device = "cpu"
        self.device = "cpu"
        if device == "cuda" or (device == "auto" and CUDA in ort.get_available_providers()):
            try:
                self.decoder, self.device = _open_on_cuda(folder / DECODER, threads), "cuda"
            except UserError as error:
                if device == "cuda":
                    raise UserError(f"CUDA was asked for, but {error}; mend that or pass --device cpu") from error
                log.warning("running on the CPU: %s", error)
        with ThreadPoolExecutor(1) as pool:  # side by side, for a quicker start
            encoder = pool.submit(open_session, folder / ENCODER, self.device, threads)
            if self.device == "cpu":
                self.decoder = open_session(folder / DECODER, "cpu", threads, spin=True)
            self.encoder = encoder.result()

    def read(
        self, pixels: np.ndarray, weights: np.ndarray, beam: int, max_length: int, indications: np.ndarray | None = None
    ) -> list[Reading]:
        """Each study [B, V, size, size] at each preference [P, M]. `indications` are ids [B, words]."""
        preferences = min(len(weights), MAX_ROWS // beam)
        images = MAX_ROWS // beam // preferences
        readings: list[Reading] = []
        for first in range(0, len(pixels), images):
            some = pixels[first : first + images]
            reasons = None if indications is None else indications[first : first + images]
            found: list[list[Hypothesis]] = [[] for _ in some]
            for start in range(0, len(weights), preferences):
                at = weights[start : start + preferences]
                stepper = Stepper(self, some, at, reasons)
                # On CUDA, dropping finished images would send their keys and values through the host.
                searched = beam_search(stepper, len(some), len(at), beam, max_length, drop=self.device == "cpu")
                for row, more in zip(found, searched, strict=True):
                    row += more
            if stepper.findings:
                chances, unfamiliarity, *maps = stepper.findings
                readings += map(Reading, found, map(tuple, chances.tolist()), unfamiliarity.tolist(), *maps)
            else:
                readings += map(Reading, found)
        return readings


class Stepper:
    """rrg.core.search.Stepper, by I/O binding."""

    def __init__(
        self, runner: Runner, pixels: np.ndarray, weights: np.ndarray, indications: np.ndarray | None = None
    ) -> None:
        self.decoder, self.device = runner.decoder, runner.device
        names = [output.name for output in runner.encoder.get_outputs()]
        binding = runner.encoder.io_binding()
        pixels, preference = np.ascontiguousarray(pixels), np.tile(weights.astype(np.float32), (len(pixels), 1, 1))
        binding.bind_cpu_input("pixels", pixels)
        binding.bind_cpu_input("preference", preference)
        for port in runner.encoder.get_inputs()[2:]:  # only a model that reads the indication has a third
            indications = np.zeros((len(pixels), port.shape[1]), np.int64) if indications is None else indications
            binding.bind_cpu_input(port.name, indications)
        for name in names:
            binding.bind_output(name, "cpu" if name in SEEN else self.device)
        runner.encoder.run_with_iobinding(binding)
        memory = dict(zip(names, binding.get_outputs(), strict=True))
        self.findings = [_finite(memory.pop(name)) for name in SEEN if name in memory]

        self.binding = self.decoder.io_binding()
        self._remember(memory)
        self.past = [port.name for port in self.decoder.get_inputs() if port.name.startswith("past_")]
        self.present = [name.replace("past_", "present_") for name in self.past]
        keys = self.memory["cross_key_0"]
        _, heads, _, width = keys.shape()
        kind = np.float16 if keys.data_type() == "tensor(float16)" else np.float32
        empty = self._on_device(np.zeros((len(pixels) * len(weights), heads, 0, width), kind))
        self.cache = [empty for _ in self.past]

    def step(self, tokens: np.ndarray, parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        binding = self.binding
        binding.bind_cpu_input("tokens", tokens)
        binding.bind_cpu_input("parents", parents)
        for name, value in zip(self.past, self.cache, strict=True):
            binding.bind_ortvalue_input(name, value)
        binding.bind_output("log_probs", "cpu")  # binding again lets onnxruntime allocate the new shapes
        binding.bind_output("candidates", "cpu")
        for name in self.present:
            binding.bind_output(name, self.device)
        self.decoder.run_with_iobinding(binding)
        log_probs, candidates, *self.cache = binding.get_outputs()
        return _finite(log_probs), candidates.numpy()

    def keep(self, images: np.ndarray) -> None:
        arrays = {name: value.numpy() for name, value in self.memory.items()}
        self._remember({name: self._on_device(x[images.repeat(len(x) // len(images))]) for name, x in arrays.items()})

    def _remember(self, memory: dict[str, ort.OrtValue]) -> None:
        self.memory = memory
        for name, value in memory.items():
            self.binding.bind_ortvalue_input(name, value)

    def _on_device(self, array: np.ndarray) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_numpy(array, self.device, 0)


def _finite(value: ort.OrtValue) -> np.ndarray:
    array = value.numpy()
    if not np.isfinite(array).all():
        raise UserError("the exported model computes NaN or infinity; export a sound checkpoint, in fp32 if need be")
    return array

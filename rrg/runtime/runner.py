"""The encoder and decoder graphs under onnxruntime. Their tensors stay on the device; only candidates come back."""

import ctypes
import io
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rrg.core.errors import UserError, first_line, log
from rrg.core.search import Hypothesis, beam_search
from rrg.core.threads import cores
from rrg.runtime.exported import DECODER, ENCODER, SEEN, read_description

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it as it is imported
try:
    import onnxruntime as ort
except ImportError as error:
    raise UserError(f"onnxruntime does not load ({first_line(error)}); install mpo-rrg[cpu] or mpo-rrg[gpu]") from error
ort.disable_telemetry_events()
ort.set_default_logger_severity(4)  # failures arrive as exceptions, and are reported in one line

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
DRIVER = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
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


def _load_cuda() -> None:
    if CUDA not in ort.get_available_providers():
        raise UserError("this build of onnxruntime has no CUDA provider; that is in mpo-rrg[gpu]")
    try:  # first, because loading CUDA's libraries only to fail costs a second and hundreds of megabytes
        ctypes.CDLL(DRIVER)
    except OSError:
        raise UserError("there is no NVIDIA driver") from None
    with redirect_stdout(io.StringIO()):  # onnxruntime prints what it cannot find
        ort.preload_dlls()


@dataclass(frozen=True)
class Reading:
    """What the model makes of one study. The optional fields need a model that has those parts."""

    hypotheses: list[Hypothesis]  # one for each preference
    findings: list[float] | None = None  # the probabilities of Description.observations
    unfamiliarity: float | None = None
    maps: np.ndarray | None = None  # log-odds [observations, side, side] over the first view's pixels
    calls: np.ndarray | None = None  # [preferences, observations], each UNLIKELY to LIKELY, if it has a phrasebook
    prompts: np.ndarray | None = None  # bool, the same shape: what it is to state. Only a checkpoint gives these


class Runner:
    """Holds no state of a search, so that threads can share it."""

    rows = MAX_ROWS

    def __init__(self, folder: Path, device: str, threads: int | None = None) -> None:
        if device not in ("auto", "cpu", "cuda"):
            raise UserError(f"the device is auto, cpu or cuda, not {device!r}")
        if device != "cpu" and read_description(folder).precision == "int8":  # CUDA lacks its matrix product
            if device == "cuda":
                log.warning("an int8 model goes back to the CPU many times in each step; export fp16 for CUDA")
            else:
                device = "cpu"
        if device == "cuda" or (device == "auto" and CUDA in ort.get_available_providers()):
            try:
                _load_cuda()
                self._open(folder, "cuda", threads)
                self._try_out()
                return
            except UserError as error:
                if device == "cuda":
                    raise UserError(f"CUDA was asked for, but {error}; mend that or pass --device cpu") from error
                log.warning("running on the CPU: %s", error)
        self._open(folder, "cpu", threads)

    def _open(self, folder: Path, device: str, threads: int | None) -> None:
        with ThreadPoolExecutor(1) as pool:  # side by side, for a quicker start
            encoder = pool.submit(open_session, folder / ENCODER, device, threads)
            self.decoder = open_session(folder / DECODER, device, threads, spin=device == "cpu")
            self.encoder, self.device = encoder.result(), device

    def _try_out(self) -> None:
        """cuDNN is loaded only at the first convolution, so a session that opens can still fail."""
        pixels, preference = self.encoder.get_inputs()[:2]
        try:
            self.read(np.zeros((1, *pixels.shape[1:]), np.uint8), np.eye(preference.shape[2])[:1], beam=1, max_length=1)
        except Exception as error:  # onnxruntime's exceptions share no base class
            raise UserError(f"it fails at first use ({first_line(error)})") from error

    def begin(self, inputs: Any, weights: np.ndarray, indications: np.ndarray | None) -> tuple[Any, dict[str, Any]]:
        """A stepper for these studies, and what the model sees in them, by the names of Reading's fields."""
        stepper = Stepper(self, inputs, weights, indications)
        return stepper, stepper.seen

    def read(
        self, pixels: Any, weights: np.ndarray, beam: int, max_length: int, indications: np.ndarray | None = None
    ) -> list[Reading]:
        """Each study [B, V, size, size] at each preference [P, M]. `indications` are ids [B, words]."""
        preferences = min(len(weights), self.rows // beam)
        images = self.rows // beam // preferences
        readings: list[Reading] = []
        for rows in (slice(first, first + images) for first in range(0, len(pixels), images)):
            passes = []
            for at in (weights[start : start + preferences] for start in range(0, len(weights), preferences)):
                stepper, seen = self.begin(pixels[rows], at, None if indications is None else indications[rows])
                # On CUDA, dropping finished images would send their keys and values through the host.
                found = beam_search(stepper, len(pixels[rows]), len(at), beam, max_length, drop=self.device == "cpu")
                passes.append(seen | {"hypotheses": np.array(found, object)})
            for name in seen.keys() & {"calls", "prompts"} | {"hypotheses"}:  # these have a value for each preference
                seen[name] = np.concatenate([one[name] for one in passes], axis=1)
            columns = {name: x if x.ndim > 2 else x.tolist() for name, x in seen.items()}
            readings += (Reading(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))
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
        self.seen = {name: _finite(memory.pop(name)) for name in SEEN if name in memory}

        self.binding = self.decoder.io_binding()
        self._remember(memory)
        ports = [port for port in self.decoder.get_inputs() if port.name.startswith("past_")]
        self.past = [port.name for port in ports]
        self.present = [name.replace("past_", "present_") for name in self.past]
        self.cache = [self._on_device(_zeros(port, rows=len(pixels) * len(weights))) for port in ports]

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


def _zeros(port: ort.NodeArg, rows: int) -> np.ndarray:
    """A past of no length."""
    shape = [size if isinstance(size, int) else 0 for size in port.shape[1:]]
    return np.zeros((rows, *shape), np.float16 if port.type == "tensor(float16)" else np.float32)


def _finite(value: ort.OrtValue) -> np.ndarray:
    array = value.numpy()
    if not np.isfinite(array).all():
        raise UserError("the exported model computes NaN or infinity; export a sound checkpoint, in fp32 if need be")
    return array

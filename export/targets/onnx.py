"""The ONNX Runtime add-on, and a graph for other runtimes."""

import abc
import shutil
from pathlib import Path

from modeling_tinyllm import TinyLM

from ..optional import import_optional
from ..options import name_option
from ..proof import Evidence, Proof
from .target import Target

GRAPH = "onnx/model.onnx"


class OnnxGraph(Target):
    title = "the ONNX graph"

    def __init__(self) -> None:
        self.add_on = import_optional("onnx_tinyllm", name_option("onnx", True), "onnx onnxruntime")

    @abc.abstractmethod
    def load_model(self, stage: Path) -> TinyLM:
        """The one that the graph computes."""

    def check_support(self, model: TinyLM) -> None:
        self.add_on.check_support(model.config)
        if sum(parameter.nbytes for _, parameter in model.named_parameters(remove_duplicate=False)) > 2e9:
            advice = f"leave {name_option('onnx', True)} out"
            raise ValueError(f"this model is too large for one ONNX file, which holds 2 GB: {advice}")

    def write(self, model: TinyLM, stage: Path) -> None:
        from .portable_graph import write_graph  # which needs onnx

        (stage / GRAPH).parent.mkdir()
        write_graph(stage / GRAPH, self.load_model(stage))

    def check(self, stage: Path, model: TinyLM, evidence: Evidence | None) -> Proof:
        from .portable_graph import check_graph

        error = check_graph(stage / GRAPH, self.load_model(stage))
        scope = "on a padded batch and a cached step"
        return Proof({"onnx": f"{GRAPH} is within {error:.2g} of the folder's logits, {scope}"})


class OnnxAddOn(OnnxGraph):
    note = "For more speed, `pip install onnx onnxruntime` and import TinyLM from `onnx_tinyllm`."

    def load_model(self, stage: Path) -> TinyLM:
        return TinyLM.from_pretrained(stage)  # whose weights may have been rounded

    def write(self, model: TinyLM, stage: Path) -> None:
        shutil.copyfile(self.add_on.__file__, stage / "onnx_tinyllm.py")
        super().write(model, stage)

"""What a user can do about the things that stay refused."""

import re
from collections.abc import Iterable

from tilework.core.errors import UnsupportedError

#: A cause gets the first that matches it.
_ADVICE = {
    r"com\.microsoft\.nchwc|microsoft\.Nhwc(Fused)?Conv": (
        "ONNX Runtime saved this file for one processor: load the original, or save it at the "
        "level ORT_ENABLE_EXTENDED"
    ),
    r"'classlabels_strings'": (
        "Fit the classifier on numbered labels, as from LabelEncoder, and look up their names in "
        "Python"
    ),
    r"type (STRING|string)|_strings?'|^(String|Regex|TfIdf|HASHTABLE|SKIP_GRAM)|\.(Tokenizer|"
    r"CategoryMapper|DictVectorizer)": (
        "Tilework has no strings: tokenize or encode the text in Python, and export the part of "
        "the model that takes and gives numbers"
    ),
    r"ml\.TreeEnsemble:": "Export the trees for version 3 of ai.onnx.ml",
    r"^Flex": (
        "Flex operators need TensorFlow itself: convert again without SELECT_TF_OPS, or export "
        "the model as ONNX"
    ),
    r"^edgetpu-custom-op|^ethos-u|EPContext": (
        "The file was compiled for one accelerator: load the model from before that step"
    ),
    r"(Beam|Greedy)Search|microsoft\.Sampling": (
        "Export the model without its search, and call it in a loop or through tw.LanguageModel"
    ),
    r"^the type (BFLOAT16|FLOAT8|FLOAT4)": (
        "Narrow floats work only inside a model: cast its inputs and outputs to float32"
    ),
    r"type (UINT64|uint64)": "Export the model with int64 in place of uint64",
    r"type (COMPLEX|complex)": "Export complex numbers as pairs of float32, along a last axis of 2",
    r"^[A-Z_\d]+: .*type float16|type (bfloat16|float64|float8)": (
        "Convert the model with float32 activations. Its weights may be float16, and "
        'precision="fp16" stores the activations as halves too'
    ),
    r"(LSTM|RNN|SVDF): (the type|an integer|the basic|codes)": (
        "Convert the model again, and leave its recurrent layers in float32"
    ),
    r"(custom|blockwise) quantization|shuffled weights|type u?int[24]\b|or 4-bit|g_idx": (
        "Quantize the float model again, in its converter's default 8-bit scheme"
    ),
    r"^(READ|ASSIGN)_VARIABLE|^VAR_HANDLE|type resource": (
        "Variables work only outside branches and loops: read them before, and assign them after"
    ),
    r"does not start as a constant": "Run it with tw.Interpreter, which keeps variables itself",
    r"weights in another file": "Convert the model with its weights inside the file",
    r"training": "Export the model for inference, as after PyTorch's model.eval()",
    r"is not a tensor": "Load it with tw.InferenceSession, which takes sequences and optionals",
    r"uses operator set": "Export it for one of those, or convert it with onnx.version_converter",
    r"of the TFLite schema": "Convert the model again with a released converter",
    r"more than the limit": "Export the model in smaller parts, or give it smaller inputs",
    r"^com\.microsoft\.": (
        "Operators of com.microsoft come from ONNX Runtime's optimisers: load the model from "
        "before that step, or supply the operator with tw.custom_operator"
    ),
    r"^\S+: ": "Export the model without that layer, or supply it with tw.custom_operator",
    r"": "Export the model without that, such as with float32 or int64 in place of another type",
}


def advised(message: str, causes: Iterable[str]) -> str:
    """The message, and then whatever advice for its causes it does not hold yet."""
    found = (next(x for key, x in _ADVICE.items() if re.search(key, cause)) for cause in causes)
    return ". ".join([message, *(x for x in dict.fromkeys(found) if x not in message)])


def with_advice(error: UnsupportedError, cause: str = "") -> UnsupportedError:
    """For a refusal that came by itself, and not in the list of all that a file lacks."""
    message = str(error)
    has_some = any(text in message for text in _ADVICE.values())
    return UnsupportedError(advised(message, [] if has_some else [cause or message]))

"""What a user can do about the things that stay refused."""

import re
from collections.abc import Iterable

_ADVICE = {
    r"com\.microsoft\.nchwc|microsoft\.(Nhwc|QLinearConv)": (
        "ONNX Runtime saved this file for one processor: load the original, or save it at the "
        "level ORT_ENABLE_EXTENDED"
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
}


def advice_for(causes: Iterable[str]) -> list[str]:
    listed = list(causes)
    return [text for cause, text in _ADVICE.items() if any(re.search(cause, x) for x in listed)]

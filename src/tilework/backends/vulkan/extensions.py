"""What a Vulkan device has beyond version 1.1, and asking for that when it is opened."""

import ctypes
from collections.abc import Iterator
from typing import Any

from tilework.backends.families import Family
from tilework.backends.vulkan import structures as s
from tilework.backends.vulkan.calls import listed, of_instance, vk
from tilework.core.capabilities import MatrixShape

_DOTS = "VK_KHR_shader_integer_dot_product"
_SIZE_CONTROL = "VK_EXT_subgroup_size_control"
_MATRICES = "VK_KHR_cooperative_matrix"
_NARROW_TYPES = "VK_KHR_shader_float16_int8"
_FLOAT_CONTROLS = "VK_KHR_shader_float_controls"
_MEMORY_MODEL = "VK_KHR_vulkan_memory_model"
#: A device that has it must be opened with it. What it leaves out concerns only drawing.
_SUBSET = "VK_KHR_portability_subset"
_BYTES, _SHORTS = "VK_KHR_8bit_storage", "VK_KHR_16bit_storage"
_COMPUTE_STAGE, _SUBGROUP_SCOPE, _SHUFFLES = 0x20, 3, 0x10
_USUAL_SUBGROUP = 32
# The `VkComponentTypeKHR` of both operands and of their sums.
_HALF, _FLOAT, _CHAR, _INT, _UCHAR, _UINT = 0, 1, 3, 5, 7, 9
_OPERANDS = {
    (_HALF, _HALF, _FLOAT): "half",
    (_CHAR, _CHAR, _INT): "ss",
    (_CHAR, _UCHAR, _INT): "su",
    (_UCHAR, _CHAR, _INT): "us",
    (_UCHAR, _UCHAR, _UINT): "uu",
}


class Extensions:
    def __init__(self, instance: int, handle: int, is_cpu: bool, family: Family) -> None:
        self._instance, self._handle = instance, handle
        found = listed(vk.EnumerateDeviceExtensionProperties, s.ExtensionProperties, handle, None)
        self.names = {x.extensionName.decode() for x in found}
        control = self.properties(s.SubgroupSizeControlProperties, _SIZE_CONTROL)
        allowed = self._features(s.SubgroupSizeControlFeatures, _SIZE_CONTROL)
        #: What a pipeline can require its sub-groups to have, or 0.
        self.subgroup_size = 0
        is_allowed = allowed.subgroupSizeControl and allowed.computeFullSubgroups
        if is_allowed and control.requiredSubgroupSizeStages & _COMPUTE_STAGE:
            size = max(family.typical.subgroup_size or _USUAL_SUBGROUP, control.minSubgroupSize)
            self.subgroup_size = min(size, control.maxSubgroupSize)
        #: Of the groups of such a pipeline.
        self.most_subgroups: int = control.maxComputeWorkgroupSubgroups
        operations = self.properties(s.SubgroupProperties).supportedOperations
        dots = self.properties(s.DotProductProperties, _DOTS)
        floats = self.properties(s.FloatControlsProperties, _FLOAT_CONTROLS)
        has = {
            # A driver that only emulates them would unpack the bytes again for every product.
            "dot": dots.integerDotProduct4x8BitPackedSignedAccelerated,
            "half": self._features(s.Float16Int8Features, _NARROW_TYPES).shaderFloat16,
            "nan_tests": floats.shaderSignedZeroInfNanPreserveFloat32,
            "shuffle": self.subgroup_size and operations & _SHUFFLES,
            "store8": self._features(s.Storage8Features, _BYTES).storageBuffer8BitAccess,
            "store16": self._features(s.Storage16Features, _SHORTS).storageBuffer16BitAccess,
        }
        #: Of the shared language. Each is still to be probed.
        self.features = tuple(name for name, is_there in has.items() if is_there)
        # A CPU's driver emulates matrices, and takes minutes to compile a large tile of them.
        self.matrix_shapes = () if is_cpu else self._best_shapes()

    def _best_shapes(self) -> tuple[MatrixShape, ...]:
        """The largest for each kind of operands."""
        largest_last = sorted(self._shapes(), key=lambda x: x.rows * x.columns * x.depth)
        return tuple({x.operands: x for x in largest_last}.values())

    def properties(self, structure: Any, extension: str | None = None) -> Any:
        """They are zeros if the device lacks the extension."""
        properties = structure()
        if extension is None or extension in self.names:
            info = s.Properties2(pNext=properties)
            vk.GetPhysicalDeviceProperties2(self._handle, ctypes.byref(info))
        return properties

    def requests(self) -> dict[str, Any]:
        """The fields of a `VkDeviceCreateInfo` that enable what is used."""
        wanted: dict[str, tuple[Any, str]] = {}
        if "store8" in self.features:
            wanted[_BYTES] = s.Storage8Features, "storageBuffer8BitAccess"
        if "store16" in self.features:
            wanted[_SHORTS] = s.Storage16Features, "storageBuffer16BitAccess"
        if "half" in self.features:
            wanted[_NARROW_TYPES] = s.Float16Int8Features, "shaderFloat16"
        if "dot" in self.features:
            wanted[_DOTS] = s.DotProductFeatures, "shaderIntegerDotProduct"
        if self.subgroup_size:
            both = "subgroupSizeControl computeFullSubgroups"
            wanted[_SIZE_CONTROL] = s.SubgroupSizeControlFeatures, both
        if self.matrix_shapes:
            wanted[_MATRICES] = s.CooperativeMatrixFeatures, "cooperativeMatrix"
            wanted[_NARROW_TYPES] = s.Float16Int8Features, "shaderFloat16 shaderInt8"
            # With the model alone, the other kernels' atomics and barriers would be invalid.
            both = "vulkanMemoryModel vulkanMemoryModelDeviceScope"
            wanted[_MEMORY_MODEL] = s.MemoryModelFeatures, both
        chain: dict[str, Any] = {}
        for structure, features in wanted.values():
            chain = {"pNext": structure(**chain, **dict.fromkeys(features.split(), 1))}
        plain = [_FLOAT_CONTROLS] * ("nan_tests" in self.features) + [_SUBSET] * (
            _SUBSET in self.names
        )
        names = s.array("s", *(name.encode() for name in (*wanted, *plain)))
        return chain | {"enabledExtensionCount": len(names), "ppEnabledExtensionNames": names}

    def _features(self, structure: Any, extension: str) -> Any:
        features = structure()
        if extension in self.names:
            vk.GetPhysicalDeviceFeatures2(self._handle, ctypes.byref(s.Features2(pNext=features)))
        return features

    def _shapes(self) -> Iterator[MatrixShape]:
        narrow = self._features(s.Float16Int8Features, _NARROW_TYPES)
        needs = (
            self.subgroup_size,
            narrow.shaderFloat16 and narrow.shaderInt8,
            self._features(s.MemoryModelFeatures, _MEMORY_MODEL).vulkanMemoryModelDeviceScope,
            self._features(s.CooperativeMatrixFeatures, _MATRICES).cooperativeMatrix,
        )
        if not all(needs):
            return
        function = of_instance(self._instance, "GetPhysicalDeviceCooperativeMatrixPropertiesKHR")
        for x in listed(function, s.CooperativeMatrixProperties, self._handle):
            operands = _OPERANDS.get((x.AType, x.BType, x.CType))
            is_plain = x.ResultType == x.CType and not x.saturatingAccumulation
            if operands and is_plain and x.scope == _SUBGROUP_SCOPE:
                shape = MatrixShape(operands, x.MSize, x.NSize, x.KSize)
                if shape.divides_tiles:
                    yield shape

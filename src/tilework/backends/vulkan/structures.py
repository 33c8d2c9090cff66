"""The structures of Vulkan that Tilework uses. Fields have the specification's names."""

import ctypes
from typing import Any, ClassVar

#: Handles are `h`, except those of instances, devices, queues and command buffers, which are `p`.
TYPES: dict[str, Any] = {
    "c": ctypes.c_char,
    "f": ctypes.c_float,
    "h": ctypes.c_uint64,
    "i": ctypes.c_int32,
    "p": ctypes.c_void_p,
    "q": ctypes.c_uint64,
    "s": ctypes.c_char_p,
    "u": ctypes.c_uint32,
    "z": ctypes.c_size_t,
}


class Structure(ctypes.Structure):
    """A pointer is given as the array or structure that it points to, which is then kept alive."""

    _preset: ClassVar[dict[str, int]]
    _pointers: ClassVar[frozenset[str]]

    def __init__(self, **values: Any) -> None:
        self._kept = values
        pointers = {x: ctypes.addressof(values[x]) for x in self._pointers.intersection(values)}
        super().__init__(**(self._preset | values | pointers))


def _structure(kind: int | None, fields: str, **nested: Any) -> Any:
    """Each field is `name:type`, or `name:type*length`; a bare name is a 32-bit word.

    `kind` is its `sType`, if it has one. The name `_` stands for fields that are not used.
    """
    listed = []
    for number, field in enumerate(("sType pNext:p " * (kind is not None) + fields).split()):
        name, _, described = field.partition(":")
        letter, _, length = described.partition("*")
        element = (TYPES | nested)[letter or "u"]
        name = f"_{number}" if name == "_" else name
        listed.append((name, element * int(length) if length else element))
    members = {
        "_fields_": listed,
        "_preset": {} if kind is None else {"sType": kind},
        "_pointers": frozenset(name for name, x in listed if x is ctypes.c_void_p),
    }
    return type("Structure", (Structure,), members)


def array(letter: str, *values: Any) -> Any:
    return (TYPES[letter] * len(values))(*values)


ApplicationInfo = _structure(0, "_:p _ pEngineName:s _ apiVersion")
InstanceCreateInfo = _structure(
    1, "flags pApplicationInfo:p _ _:p enabledExtensionCount ppEnabledExtensionNames:p"
)
_Limits = _structure(
    None,
    """_:u*5 maxTexelBufferElements _ maxStorageBufferRange
    _:u*3 _:q*2 _:u*3 maxPerStageDescriptorStorageBuffers _:u*34
    maxComputeSharedMemorySize _:u*3 maxComputeWorkGroupInvocations maxComputeWorkGroupSize:u*3
    _:u*13 _:z _:q minUniformBufferOffsetAlignment:q _:q _:u*22 timestampPeriod:f _:u*12 _:q*3""",
)
Properties = _structure(
    None,
    """apiVersion driverVersion vendorID deviceID deviceType deviceName:c*256 _:c*16
    limits:Limits _:u*5""",
    Limits=_Limits,
)
Properties2 = _structure(1000059001, "properties:Properties", Properties=Properties)
IDProperties = _structure(1000071004, "deviceUUID:u*4 driverUUID:u*4 _:u*4")
Maintenance3Properties = _structure(1000168000, "_ maxMemoryAllocationSize:q")
DriverProperties = _structure(1000196000, "_ driverName:c*256 driverInfo:c*256 _")
SMBuiltinsPropertiesNV = _structure(1000154001, "shaderSMCount _")
ShaderCorePropertiesAMD = _structure(
    1000185000, "shaderEngineCount shaderArraysPerEngineCount computeUnitsPerShaderArray _:u*11"
)
DotProductFeatures = _structure(1000280000, "shaderIntegerDotProduct")
DotProductProperties = _structure(
    1000280001, "_:u*4 integerDotProduct4x8BitPackedSignedAccelerated _:u*25"
)
Features2 = _structure(1000059000, "_:u*55")
FloatControlsProperties = _structure(
    1000197000, "_:u*3 shaderSignedZeroInfNanPreserveFloat32 _:u*13"
)
Float16Int8Features = _structure(1000082000, "shaderFloat16 shaderInt8")
MemoryModelFeatures = _structure(1000211000, "vulkanMemoryModel vulkanMemoryModelDeviceScope _")
SubgroupProperties = _structure(1000094000, "_ _ supportedOperations _")
SubgroupSizeControlFeatures = _structure(1000225002, "subgroupSizeControl computeFullSubgroups")
SubgroupSizeControlProperties = _structure(
    1000225000,
    "minSubgroupSize maxSubgroupSize maxComputeWorkgroupSubgroups requiredSubgroupSizeStages",
)
Storage8Features = _structure(1000177000, "storageBuffer8BitAccess _ _")
Storage16Features = _structure(1000083000, "storageBuffer16BitAccess _ _ _")
CooperativeMatrixFeatures = _structure(1000506000, "cooperativeMatrix _")
CooperativeMatrixProperties = _structure(
    1000506001, "MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope"
)
ExtensionProperties = _structure(None, "extensionName:c*256 _")
QueueFamilyProperties = _structure(None, "queueFlags _ timestampValidBits _:u*3")
MemoryProperties = _structure(
    None,
    "memoryTypeCount memoryTypes:Type*32 _ memoryHeaps:Heap*16",
    Type=_structure(None, "propertyFlags heapIndex"),
    Heap=_structure(None, "size:q _"),
)
DeviceQueueCreateInfo = _structure(2, "_ queueFamilyIndex queueCount pQueuePriorities:p")
DeviceCreateInfo = _structure(
    3,
    """_ queueCreateInfoCount pQueueCreateInfos:p _ _:p
    enabledExtensionCount ppEnabledExtensionNames:p _:p""",
)

BufferCreateInfo = _structure(12, "_ size:q usage _ _ _:p")
BufferViewCreateInfo = _structure(13, "_ buffer:h format offset:q range:q")
MemoryRequirements = _structure(None, "size:q _:q memoryTypeBits")
MemoryAllocateInfo = _structure(5, "allocationSize:q memoryTypeIndex")
MappedMemoryRange = _structure(6, "memory:h offset:q size:q")

ShaderModuleCreateInfo = _structure(16, "_ codeSize:z pCode:p")
RequiredSubgroupSize = _structure(1000225001, "requiredSubgroupSize")
ShaderStageCreateInfo = _structure(18, "flags stage module:h pName:s _:p")
ComputePipelineCreateInfo = _structure(
    29, "_ stage:Stage layout:h _:h _", Stage=ShaderStageCreateInfo
)
PipelineLayoutCreateInfo = _structure(30, "_ setLayoutCount pSetLayouts:p _ _:p")
SetLayoutBinding = _structure(None, "binding descriptorType descriptorCount stageFlags _:p")
SetLayoutCreateInfo = _structure(32, "_ bindingCount pBindings:p")
DescriptorPoolCreateInfo = _structure(33, "_ maxSets poolSizeCount pPoolSizes:p")
SetAllocateInfo = _structure(34, "descriptorPool:h descriptorSetCount pSetLayouts:p")
WriteDescriptorSet = _structure(
    35, "dstSet:h dstBinding _ descriptorCount descriptorType _:p pBufferInfo:p pTexelBufferView:p"
)

CommandPoolCreateInfo = _structure(39, "flags queueFamilyIndex")
CommandBufferAllocateInfo = _structure(40, "commandPool:h _ commandBufferCount")
CommandBufferBeginInfo = _structure(42, "flags _:p")
MemoryBarrier = _structure(46, "srcAccessMask dstAccessMask")
SubmitInfo = _structure(4, "_ _:p _:p commandBufferCount pCommandBuffers:p _ _:p")
FenceCreateInfo = _structure(8, "_")
QueryPoolCreateInfo = _structure(11, "_ queryType queryCount _")

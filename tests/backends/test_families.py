"""Devices are matched to their families by the names that drivers give them."""

from types import SimpleNamespace

import pyopencl as cl
import pytest

from tilework.backends.families import FAMILIES, family_of
from tilework.backends.opencl import reported

NAMES = {
    "llvmpipe": [
        "llvmpipe (LLVM 15.0.6, 256 bits)",
        "zink Vulkan 1.3(llvmpipe (LLVM 19.1.7, 256 bits) (MESA_LLVMPIPE))",
        "ANGLE (Google, Vulkan 1.3.0 (SwiftShader Device (Subzero) (0x0000C0DE)))",
        "D3D12 (Microsoft Basic Render Driver)",
        "Apple Software Renderer",
    ],
    "mali-g52": [
        *("Mali-G52 r1 (Panfrost)", "Mali-T860 (Panfrost)", "Mali-G31", "Mali-G52 r1p0"),
        *("Mali-G72 MP3", "Mali-G76MC4", "Mali-TDVX r0p0"),
    ],
    "mali-g610": [
        *("Mali-G610 (Panfrost)", "Mali-LODX r0p0", "Mali-G57 MC2", "Mali-G310", "Mali-G510"),
        *("Mali-G710", "Mali-G715-Immortalis MC11", "Immortalis-G720", "Mali-G1-Ultra MC12"),
        "ANGLE (ARM, Vulkan 1.3.247 (Mali-G78 (0x92020010)), Mali-G78-44.0.0)",
    ],
    "adreno-660": [
        *("FD660", "FD740v3", "FDA32", "Adreno (TM) 740", "Turnip Adreno (TM) 660"),
        *("QUALCOMM Adreno(TM)", "Adreno X1-85", "Qualcomm(R) Adreno(TM) X1-85 GPU"),
    ],
    "videocore-6": ["V3D 4.2", "V3D 4.2.14.0", "V3D 7.1.7.0"],
    "intel-xe": [
        *("Mesa Intel(R) UHD Graphics 620 (KBL GT2)", "Intel(R) Graphics [0x46a6]"),
        *("Intel(R) Arc(tm) A770 Graphics (DG2)", "D3D12 (Intel(R) Iris(R) Xe Graphics)"),
        "ANGLE (Intel, Intel(R) UHD Graphics 630 Direct3D11 vs_5_0 ps_5_0, D3D11)",
    ],
    "amd-rdna": [
        "AMD Radeon 780M (radeonsi, phoenix, LLVM 19.1.7, DRM 3.61, 6.12.0)",
        *("AMD Custom GPU 0405 (RADV VANGOGH)", "RENOIR (radeonsi, renoir, ACO)"),
        *("gfx1103", "gfx90c:xnack-", "AMD Radeon Pro 5500M Compute Engine", "Samsung Xclipse 920"),
    ],
    "nvidia": [
        *("NVIDIA H200/PCIe/SSE2", "GeForce GTX 1080", "Tesla T4", "NVIDIA Tegra Orin (nvgpu)"),
        *("NV137", "NVE7", "TU117 (NVK TU117)"),
    ],
    "apple": [
        *("Apple M2 Pro", "Apple M1 (G13G B1)"),
        "ANGLE (Apple, ANGLE Metal Renderer: Apple M1, Version 14.5 (Build 23F79))",
    ],
    "unknown": ["PowerVR B-Series BXE-4-32", "Vivante GC7000UL", "virgl", "Intelligent Vision 2"],
}


@pytest.mark.parametrize("family", [*FAMILIES, "unknown"])
def test_names(family):
    assert {x: family_of(x).name for x in NAMES[family]} == dict.fromkeys(NAMES[family], family)


def opencl_gpu(name, vendor="", platform="", units=4, is_local=True, extensions=""):
    kinds = cl.device_local_mem_type
    return SimpleNamespace(
        **{"name": name, "vendor": vendor, "extensions": extensions, "int_ptr": 0},
        platform=SimpleNamespace(name=platform),
        type=cl.device_type.GPU,
        max_compute_units=units,
        local_mem_type=kinds.LOCAL if is_local else kinds.GLOBAL,
    )


@pytest.mark.parametrize(
    ("name", "vendor", "family"),
    [
        ("Ellesmere", "Advanced Micro Devices, Inc.", "amd-rdna"),
        ("Orin", "NVIDIA Corporation", "nvidia"),
        ("Iris Pro", "Intel", "intel-xe"),
        ("Mali-G52 r1p0", "ARM", "mali-g52"),
        ("PowerVR GE8320", "Imagination Technologies", "unknown"),
    ],
)
def test_an_opencl_name_may_need_its_vendor(name, vendor, family):
    assert reported.family(opencl_gpu(name, vendor)).name == family


def test_only_an_unknown_gpu_is_believed_about_its_local_memory():
    def is_fast(name, is_local):
        return reported.has_fast_local_memory(opencl_gpu(name, is_local=is_local))

    assert is_fast("Vivante", True) and not is_fast("Vivante", False)
    assert is_fast("AMD Radeon 780M (radeonsi)", False) and not is_fast("Mali-G610", True)


def test_compute_units_are_cores_that_hold_work_groups(monkeypatch):
    def units(name, platform, count, **facts):
        return reported.compute_units(opencl_gpu(name, "", platform, count, **facts))

    def sixteen(device, question, room, answer, size):
        answer._obj.value = 16

    monkeypatch.setattr(reported, "function", lambda name: sixteen)
    attributes = {"extensions": "cl_intel_device_attribute_query"}
    assert units("Intel(R) Iris(R) Xe Graphics", "Intel(R) OpenCL Graphics", 96, **attributes) == 6
    assert units("Intel(R) UHD Graphics 630", "Apple", 24) == 3
    assert units("Mesa Intel(R) Xe Graphics (TGL GT2)", "rusticl", 6) == 6
    assert units("FD660", "rusticl", 9999) == FAMILIES["adreno-660"].typical.compute_units
    assert units("NVIDIA H200", "NVIDIA CUDA", 132) == 132


@pytest.mark.parametrize(
    ("names", "is_shared"),
    [
        (["Mali-G610 (Panfrost)", "FD660", "V3D 4.2", "Apple M1 (G13G B1)", "llvmpipe"], True),
        (["Mesa Intel(R) Arc(tm) Graphics (MTL)", "Intel(R) Arc(TM) 140V GPU"], True),
        (["Mesa Intel(R) UHD Graphics 620 (KBL GT2)", "NVIDIA Tegra Orin (nvgpu)"], True),
        (["Intel(R) Arc(TM) A770M Graphics", "Mesa Intel(R) Graphics (BMG G21)"], False),
        (["Intel(R) Arc(TM) Pro B60 Graphics", "Intel(R) Iris(R) Xe MAX Graphics"], False),
        (["NVIDIA H200/PCIe/SSE2", "AMD Radeon RX 6800 (radeonsi, navi21)", "virgl"], False),
    ],
)
def test_no_cards_buffers_are_mapped(names, is_shared):
    assert {family_of(name).maps_buffers(name) for name in names} == {is_shared}

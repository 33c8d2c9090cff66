"""The dialect that GLES and Vulkan share."""

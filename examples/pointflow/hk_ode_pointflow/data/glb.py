"""GLB scenes, through trimesh."""

import io
import json
import logging
import struct
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError, require
from .shape import Shape, check_count

_TRIANGLE_FAN = 6

_log = logging.getLogger(__name__)


def read_glb(path: Path) -> list[Shape]:
    """The scene as one shape, with each part wherever its nodes place it."""
    trimesh = require("trimesh", "pointflow")
    content = path.read_bytes()
    magic, version, length, json_length = struct.unpack_from("<4s3I", content)
    if (magic, version) != (b"glTF", 2) or length > len(content):
        raise ValueError("it is not a whole file of glTF 2")
    _check_supported(path, json.loads(content[20 : 20 + json_length]))
    scene = trimesh.load_scene(io.BytesIO(content), "glb", skip_materials=True, process=False)
    placed = [scene.graph[node] for node in scene.graph.nodes_geometry]
    parts = [(matrix, scene.geometry[name]) for matrix, name in placed]
    meshes = [(matrix, part) for matrix, part in parts if isinstance(part, trimesh.Trimesh)]
    kept = meshes or [(m, part) for m, part in parts if isinstance(part, trimesh.PointCloud)]
    if left_out := len(parts) - len(kept):
        _log.warning("%s: left out %d parts that are only lines or loose points", path, left_out)
    check_count(path, sum(len(part.vertices) for _, part in kept))
    vertices = [part.vertices @ matrix[:3, :3].T + matrix[:3, 3] for matrix, part in kept]
    if not meshes:
        return [Shape.from_scan(str(path), np.concatenate([np.empty((0, 3)), *vertices]))]
    joined = trimesh.util.append_faces(vertices, [part.faces for _, part in meshes])
    return [Shape.from_mesh(str(path), *joined)]


def _check_supported(path: Path, gltf: dict[str, Any]) -> None:
    """Refuses what trimesh would skip, or give wrong coordinates for, without an error."""
    primitives = [part for mesh in gltf.get("meshes", []) for part in mesh["primitives"]]
    positions = [gltf["accessors"][part["attributes"]["POSITION"]] for part in primitives]
    check_count(path, max((accessor["count"] for accessor in gltf.get("accessors", [])), default=0))
    nodes = gltf.get("nodes", [])
    extensions = " ".join(gltf.get("extensionsUsed", []))
    required = " ".join(gltf.get("extensionsRequired", []))
    if "draco" in required:
        require("DracoPy", "formats")
    features = {
        "meshopt compression": "meshopt" in required,
        "GPU instancing": "gpu_instancing" in extensions,
        "quantised positions": any(accessor.get("normalized") for accessor in positions),
        "sparse positions": any("sparse" in accessor for accessor in positions),
        "triangle fans": any(part.get("mode") == _TRIANGLE_FAN for part in primitives),
        "a mesh on a camera": any(_has_mesh(nodes, node) for node in nodes if "camera" in node),
        "buffers in other files": any(
            not buffer.get("uri", "data:").startswith("data:") for buffer in gltf.get("buffers", [])
        ),
    }
    if used := " and ".join(name for name, present in features.items() if present):
        raise UserError(f"{path}: uses {used}, which cannot be read. Export it without, or as PLY.")


def _has_mesh(nodes: list[dict], node: dict) -> bool:
    return "mesh" in node or any(_has_mesh(nodes, nodes[i]) for i in node.get("children", []))

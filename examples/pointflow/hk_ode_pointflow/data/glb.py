"""Reads GLB scenes with trimesh, and applies the skins and morph targets that trimesh ignores."""

import io
import json
import logging
import struct
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError, require
from .shape import Shape, check_count

_POINTS, _TRIANGLE_FAN = 0, 6  # Modes of a primitive.

_log = logging.getLogger(__name__)


def read_glb(path: Path) -> list[Shape]:
    """The scene as one shape, in the pose that it has before any animation."""
    trimesh = require("trimesh", "pointflow")
    content = path.read_bytes()
    magic, version, length, json_length = struct.unpack_from("<4s3I", content)
    if (magic, version) != (b"glTF", 2) or length > len(content):
        raise ValueError("it is not a complete glTF 2 file")
    gltf, rest = json.loads(content[20 : 20 + json_length]), content[20 + json_length :]
    _separate_primitives(gltf)
    _check_supported(path, gltf)
    text = json.dumps(gltf).encode()
    header = struct.pack("<4s3I4s", magic, version, 20 + len(text) + len(rest), len(text), b"JSON")
    file = io.BytesIO(header + text + rest)
    scene = trimesh.load_scene(file, "glb", skip_materials=True, process=False)
    placed = [scene.graph[node] for node in scene.graph.nodes_geometry]
    parts = [(matrix, scene.geometry[name]) for matrix, name in placed]
    meshes = [(matrix, part) for matrix, part in parts if isinstance(part, trimesh.Trimesh)]
    kept = meshes or [(m, part) for m, part in parts if isinstance(part, trimesh.PointCloud)]
    if left_out := len(parts) - len(kept):
        _log.warning("%s: left out %d parts that are only lines or loose points", path, left_out)
    check_count(path, sum(len(part.vertices) for _, part in kept))
    vertices = [_posed(part, matrix, scene.graph) for matrix, part in kept]
    if not meshes:
        return [Shape.from_scan(str(path), np.concatenate([np.empty((0, 3)), *vertices]))]
    joined = trimesh.util.append_faces(vertices, [part.faces for _, part in meshes])
    return [Shape.from_mesh(str(path), *joined)]


def _separate_primitives(gltf: dict[str, Any]) -> None:
    """Gives each use of a primitive a node and a mesh of its own, with what `_posed` needs.

    trimesh passes on a mesh's `extras` as metadata, and decodes attributes that start with "_".
    """
    nodes, meshes = gltf.get("nodes", []), list[dict]()
    for node in list(nodes):
        node.pop("name", None)  # trimesh then names it by its index, as a skin does.
        node.pop("camera", None)  # trimesh would drop all that is attached to the first camera.
        mesh = gltf["meshes"][node.pop("mesh")] if "mesh" in node else {"primitives": []}
        weights = node.get("weights", mesh.get("weights", []))
        skin = gltf["skins"][node["skin"]] if "skin" in node else {"joints": []}
        for primitive in mesh["primitives"]:
            if "POSITION" not in (own := primitive["attributes"]):
                continue  # The specification says to skip it.
            targets = enumerate(zip(weights, primitive.get("targets", []), strict=False))
            morphs = {f"_MORPH_{i}": (w, t) for i, (w, t) in targets if w and "POSITION" in t}
            attributes = {name: target["POSITION"] for name, (_, target) in morphs.items()}
            if skin["joints"]:
                attributes |= {f"_{n}": own[n] for n in own if n.startswith(("JOINTS", "WEIGHTS"))}
            if "inverseBindMatrices" in skin:
                attributes["_BIND"] = skin["inverseBindMatrices"]
            pose = {"morphs": {n: w for n, (w, _) in morphs.items()}, "joints": skin["joints"]}
            attributes = {n: own[n] for n in own if not n.startswith("_")} | attributes
            node.setdefault("children", []).append(len(nodes))
            nodes.append({"mesh": len(meshes)})
            meshes.append({"primitives": [primitive | {"attributes": attributes}], "extras": pose})
    gltf["meshes"] = meshes


def _posed(part: Any, matrix: np.ndarray, graph: Any) -> np.ndarray:
    """A part's vertices in scene coordinates. A skinned part follows its joints, not its node."""
    vertices, joints = np.asarray(part.vertices), part.metadata["joints"]
    for name, weight in part.metadata["morphs"].items():
        vertices = vertices + weight * part.vertex_attributes[name]
    if not joints:
        return vertices @ matrix[:3, :3].T + matrix[:3, 3]
    attributes = part.vertex_attributes
    if not (sets := [n.removeprefix("_JOINTS") for n in attributes if n.startswith("_JOINTS")]):
        return vertices
    matrices = np.array([graph[str(joint)][0] for joint in joints])
    if "_BIND" in attributes:  # Its matrices are stored column by column.
        matrices = matrices @ attributes["_BIND"][: len(joints)].swapaxes(1, 2)
    indices = np.hstack([attributes[f"_JOINTS{n}"] for n in sets]).astype(int)
    weights = np.hstack([attributes[f"_WEIGHTS{n}"] for n in sets]).astype(float)
    weights /= weights.sum(axis=1, keepdims=True)  # They may be stored as integers.
    blended = np.einsum("vj,vjrc->vrc", weights, matrices[indices, :3])
    return np.einsum("vrc,vc->vr", blended[..., :3], vertices) + blended[..., 3]


def _check_supported(path: Path, gltf: dict[str, Any]) -> None:
    """Rejects features that trimesh would silently skip, or read with wrong coordinates."""
    primitives = [mesh["primitives"][0] for mesh in gltf["meshes"]]
    positions = [
        gltf["accessors"][index]
        for part in primitives
        for name, index in part["attributes"].items()
        if name.startswith(("POSITION", "_MORPH"))
    ]
    check_count(path, max((accessor["count"] for accessor in gltf.get("accessors", [])), default=0))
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
        "skinned or morphed points": any(
            mesh["primitives"][0].get("mode") == _POINTS and any(mesh["extras"].values())
            for mesh in gltf["meshes"]
        ),
        "buffers in other files": any(
            not buffer.get("uri", "data:").startswith("data:") for buffer in gltf.get("buffers", [])
        ),
    }
    if used := " and ".join(name for name, present in features.items() if present):
        raise UserError(f"{path}: uses {used}, which cannot be read. Export it without, or as PLY.")

"""Outlines and points from ASAP XML, ImageScope XML and QuPath GeoJSON."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from defusedxml import ElementTree

from gigamil.data.errors import InputError
from gigamil.data.paths import AnyPath
from gigamil.data.tables import fold

UNNAMED = "unnamed"
_IMAGESCOPE_RECTANGLE, _IMAGESCOPE_ELLIPSE = "1", "2"
_IMAGESCOPE_ARROW_AND_RULER = ("3", "4")


@dataclass(frozen=True)
class Shape:
    name: str
    """Its class, group or layer, in lower case."""
    geometry: shapely.Geometry
    """Points or an area, in level-0 pixels."""


def read_annotations(path: AnyPath, scan_origin: tuple[float, float] = (0, 0)) -> list[Shape]:
    """QuPath counts from the corner of the scanned area, which lies at `scan_origin`."""
    try:
        if path.suffix.lower() != ".xml":
            return list(_qupath(json.loads(path.read_bytes()), scan_origin))
        root = ElementTree.fromstring(path.read_bytes())
        if root.tag not in ("ASAP_Annotations", "Annotations"):
            raise ValueError(f"its root is <{root.tag}>")
        return list(_asap(root) if root.tag == "ASAP_Annotations" else _imagescope(root))
    except (
        *(ValueError, LookupError, TypeError, AttributeError, RecursionError),
        *(ElementTree.ParseError, shapely.errors.ShapelyError),
    ) as error:
        raise InputError(
            f"{path}: not ASAP XML, ImageScope XML or QuPath GeoJSON ({error}); export it again"
        ) from None


def _vertices(parent: Element, tag: str) -> np.ndarray:
    # Both programs write a decimal comma where the computer's locale has one.
    pairs = [[float(v.attrib[axis].replace(",", ".")) for axis in "XY"] for v in parent.iter(tag)]
    return np.reshape(pairs, (-1, 2))


def _mended(area: shapely.Geometry) -> shapely.Geometry:
    """Hand-drawn outlines cross themselves."""
    return shapely.make_valid(area, method="structure", keep_collapsed=False)


def _area(vertices: np.ndarray) -> shapely.Geometry:
    return _mended(shapely.Polygon(vertices if len(vertices) > 2 else None))


def _asap(root: Element) -> Iterator[Shape]:
    for annotation in root.iter("Annotation"):
        kind, vertices = annotation.get("Type"), _vertices(annotation, "Coordinate")
        group = fold(annotation.get("PartOfGroup", ""))
        name = UNNAMED if group in ("", "none") else group
        if kind in ("Dot", "PointSet"):
            yield Shape(name, shapely.MultiPoint(vertices))
        elif kind != "Measurement":
            yield Shape(name, _area(vertices))


def _imagescope(root: Element) -> Iterator[Shape]:
    for layer in root.iter("Annotation"):
        described = [
            attribute.get("Value") or attribute.get("Name", "").replace("Description", "")
            for attribute in layer.findall("Attributes/Attribute")
        ]
        layer_name = next(filter(None, [layer.get("Name"), *described]), "")
        regions = [
            r for r in layer.iter("Region") if r.get("Type") not in _IMAGESCOPE_ARROW_AND_RULER
        ]
        holes = shapely.union_all([_region(r) for r in regions if r.get("NegativeROA") == "1"])
        for region in regions:
            if region.get("NegativeROA") != "1":
                name = layer_name or region.get("Text") or f"layer {layer.get('Id')}"
                yield Shape(fold(name), _region(region).difference(holes))


def _region(region: Element) -> shapely.Geometry:
    vertices = _vertices(region, "Vertex")
    if len(vertices) == 1:
        return shapely.MultiPoint(vertices)
    if len(vertices) == 2 and region.get("Type") in (_IMAGESCOPE_RECTANGLE, _IMAGESCOPE_ELLIPSE):
        if region.get("Type") == _IMAGESCOPE_RECTANGLE:
            return shapely.box(*vertices.ravel())
        centre, radii = vertices.mean(axis=0), np.abs(vertices[1] - vertices[0]) / 2
        return shapely.transform(shapely.Point(0, 0).buffer(1), lambda xy: centre + xy * radii)
    return _area(vertices)


def _qupath(document: Any, origin: tuple[float, float]) -> Iterator[Shape]:
    for feature in document if isinstance(document, list) else document.get("features", [document]):
        properties = feature.get("properties") or {}
        classification = properties.get("classification") or {}
        if not isinstance(classification, dict):
            classification = {"name": classification}
        name = classification.get("name") or ": ".join(classification.get("names", []))
        name = fold(name or properties.get("name") or UNNAMED)
        geometry = shapely.geometry.shape(feature["geometry"])
        for part in shapely.get_parts(shapely.transform(geometry, lambda xy: xy + origin)):
            dimensions = shapely.get_dimensions(part)
            if dimensions != 1:  # A line is a ruler or an arrow.
                yield Shape(name, _mended(part) if dimensions else part)

"""Writes an RGB array in each slide format that has no sample of a useful size."""

import struct

import numpy as np
import pydicom
import simplejpeg
import tifffile
from PIL import Image

from gigamil.data.synthetic import write_svs

TILE = 256
JPEG_TILES = {"tile": (TILE, TILE), "photometric": "rgb", "compression": "jpeg"}


def tiles_of(pixels):
    for y in range(0, pixels.shape[0], TILE):
        for x in range(0, pixels.shape[1], TILE):
            yield np.ascontiguousarray(pixels[y : y + TILE, x : x + TILE])


def svs(folder, pixels, mpp):
    write_svs(folder / "a.svs", pixels, mpp)
    return folder / "a.svs"


def svs_upper_case(folder, pixels, mpp):
    return svs(folder, pixels, mpp).rename(folder / "a.SVS")


def svs_jpeg2000(folder, pixels, mpp):
    options = JPEG_TILES | {"compression": 33005, "metadata": None}
    tifffile.imwrite(folder / "a.svs", pixels, description=f"Aperio Image\n|MPP = {mpp}", **options)
    return folder / "a.svs"


def tiff(folder, pixels, mpp, **options):
    resolution = {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "centimeter"}
    tifffile.imwrite(folder / "a.tif", pixels, **resolution, **{"photometric": "rgb"} | options)
    return folder / "a.tif"


def tiff_jpeg(folder, pixels, mpp):
    return tiff(folder, pixels, mpp, **JPEG_TILES)


def tiff_deflate(folder, pixels, mpp):
    return tiff(folder, pixels, mpp, tile=(TILE, TILE), compression="zlib", predictor=True)


def tiff_strips(folder, pixels, mpp):
    return tiff(folder, pixels, mpp, rowsperstrip=37, compression="lzw")


def ome(folder, pixels, mpp, planar=False):
    metadata = {f"PhysicalSize{axis}": mpp * 1000 for axis in "XY"}
    metadata |= {f"PhysicalSize{axis}Unit": "nm" for axis in "XY"}
    options = JPEG_TILES | ({"compression": "zlib", "planarconfig": "separate"} if planar else {})
    levels = [np.moveaxis(p, -1, 0) if planar else p for p in (pixels, pixels[::2, ::2])]
    with tifffile.TiffWriter(folder / "a.ome.tiff", ome=True) as file:
        file.write(levels[0], subifds=1, metadata=metadata, **options)
        file.write(levels[1], subfiletype=1, **options)
    return folder / "a.ome.tiff"


def ome_planar(folder, pixels, mpp):
    return ome(folder, pixels, mpp, planar=True)


def png(folder, pixels, mpp):
    Image.fromarray(pixels).save(folder / "a.png", dpi=(25400 / mpp,) * 2)
    return folder / "a.png"


def philips(folder, pixels, mpp):
    def attribute(name, content):
        return f'<Attribute Name="{name}">{content}</Attribute>'

    def array(name, kind, *objects):
        inner = "".join(f'<DataObject ObjectType="{kind}">{each}</DataObject>' for each in objects)
        return attribute(name, f"<Array>{inner}</Array>")

    def spacing(downsample):
        return attribute("DICOM_PIXEL_SPACING", f'"{mpp * downsample / 1000}" ' * 2).replace(
            " <", "<"
        )

    levels = array(
        "PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", "PixelDataRepresentation", spacing(1), spacing(2)
    )
    scan = attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacing(1) + levels
    images = array("PIM_DP_SCANNED_IMAGES", "DPScannedImage", scan)
    xml = f'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">{images}</DataObject>'
    with tifffile.TiffWriter(folder / "a.tiff") as file:
        file.write(pixels, software="Philips DP v1.0", description=xml, metadata=None, **JPEG_TILES)
        file.write(pixels[::2, ::2], subfiletype=1, metadata=None, **JPEG_TILES)
    return folder / "a.tiff"


def dicom(folder, pixels, mpp):
    (folder / "a").mkdir()
    series = pydicom.uid.generate_uid()
    for downsample in (2, 1):
        level, data = pixels[::downsample, ::downsample], pydicom.Dataset()
        data.SOPClassUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage
        data.SOPInstanceUID, data.SeriesInstanceUID = pydicom.uid.generate_uid(), series
        data.ImageType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
        data.DimensionOrganizationType = "TILED_FULL"
        data.TotalPixelMatrixRows, data.TotalPixelMatrixColumns = level.shape[:2]
        measures, shared = pydicom.Dataset(), pydicom.Dataset()
        measures.PixelSpacing = [mpp * downsample / 1000] * 2
        shared.PixelMeasuresSequence = [measures]
        data.SharedFunctionalGroupsSequence = [shared]
        data.set_pixel_data(np.stack(list(tiles_of(level))), "RGB", 8)
        data.save_as(folder / "a" / f"{3 - downsample}.dcm", enforce_file_format=True)
    return folder / "a" / "1.dcm"


def mrxs(folder, pixels, mpp, offset=(0, 0)):
    """`offset`: unscanned tiles to the left and above."""
    across, down = pixels.shape[1] // TILE, pixels.shape[0] // TILE
    columns, rows = across + offset[0], down + offset[1]
    data, entries = b"", b""
    for index, tile in enumerate(tiles_of(pixels)):
        encoded = simplejpeg.encode_jpeg(tile, 90)
        place = (index // across + offset[1]) * columns + index % across + offset[0]
        entries += struct.pack("<4i", place, len(data), len(encoded), 0)
        data += encoded
    head = b"01.02" + b"0" * 32
    at = len(head)
    pointers = struct.pack("<7i", at + 8, 0, at + 12, 0, at + 20, across * down, 0)
    sections = {
        "GENERAL": f"SLIDE_ID={'0' * 32} SLIDE_VERSION=01.03 OBJECTIVE_MAGNIFICATION=20 "
        f"IMAGENUMBER_X={columns} IMAGENUMBER_Y={rows} CameraImageDivisionsPerSide=1",
        "HIERARCHICAL": "INDEXFILE=Index.dat HIER_COUNT=1 NONHIER_COUNT=1 HIER_0_COUNT=1 "
        "HIER_0_NAME=Slide~zoom~level HIER_0_VAL_0_SECTION=LEVEL NONHIER_0_NAME=Other "
        "NONHIER_0_COUNT=1 NONHIER_0_VAL_0=Other",
        "DATAFILE": "FILE_COUNT=1 FILE_0=Data0000.dat",
        "LEVEL": f"IMAGE_CONCAT_FACTOR=0 OVERLAP_X=0 OVERLAP_Y=0 MICROMETER_PER_PIXEL_X={mpp} "
        f"MICROMETER_PER_PIXEL_Y={mpp} IMAGE_FILL_COLOR_BGR=0 DIGITIZER_WIDTH={TILE} "
        f"DIGITIZER_HEIGHT={TILE} IMAGE_FORMAT=JPEG",
    }
    ini = " ".join(f"[{name}] {settings}" for name, settings in sections.items())
    (folder / "a").mkdir()
    (folder / "a" / "Slidedat.ini").write_text(ini.replace(" ", "\n").replace("~", " "))
    (folder / "a" / "Index.dat").write_bytes(head + pointers + entries)
    (folder / "a" / "Data0000.dat").write_bytes(data)
    (folder / "a.mrxs").write_bytes(simplejpeg.encode_jpeg(pixels[:8, :8].copy()))
    return folder / "a.mrxs"


def damage_tile(path, index, start=0.0):
    """Zeroes one level-0 tile of a TIFF from `start` of its length on."""
    with tifffile.TiffFile(path) as file:
        offset, length = file.pages[0].dataoffsets[index], file.pages[0].databytecounts[index]
    with path.open("r+b") as file:
        file.seek(offset + int(length * start))
        file.write(bytes(length - int(length * start)))


WRITERS = [
    *(svs, svs_upper_case, svs_jpeg2000, tiff_jpeg, tiff_deflate, tiff_strips),
    *(ome, ome_planar, png, philips, dicom, mrxs),
]

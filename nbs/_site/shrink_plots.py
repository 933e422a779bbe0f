"""Store the plots in the given notebooks with a palette of 256 colours, which takes a third of the space."""

import base64
import io
import sys

from fastcore.nbio import read_nb, write_nb
from PIL import Image


def with_palette(encoded: str) -> str:
    image = Image.open(io.BytesIO(base64.b64decode(encoded)))
    if image.mode == "P":
        return encoded
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    png = io.BytesIO()
    on_white.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(png, "png", optimize=True)
    return base64.b64encode(png.getvalue()).decode()


if __name__ == "__main__":
    for path in sys.argv[1:]:
        nb = read_nb(path)
        for output in (output for cell in nb.cells for output in cell.get("outputs", [])):
            if "image/png" in output.get("data", {}):
                output["data"]["image/png"] = with_palette(output["data"]["image/png"])
        write_nb(nb, path)

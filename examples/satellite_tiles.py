"""Write made-up satellite tiles and a table of their targets, to try `fastconv train --task regress` on.

    python examples/satellite_tiles.py FOLDER

Each tile has twelve bands of reflectance and one of height in metres. Some lie at the edge of a swath, where
they hold the no-data value.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter

SIDE, NO_DATA = 32, -9999
SOIL = np.linspace(900, 3000, 12)
FOREST = np.array([300, 350, 600, 350, 900, 2300, 2900, 3100, 3200, 3000, 1500, 700])
# A pixel's size, GeoTIFF's (empty) directory of keys, and GDAL's no-data tag.
TAGS = [(33550, "d", 3, (10, 10, 0)), (34735, "H", 4, (1, 1, 0, 0)), (42113, "s", 0, str(NO_DATA))]


def smooth_noise(rng: np.random.Generator, width: float) -> np.ndarray:
    noise = gaussian_filter(rng.standard_normal((SIDE, SIDE)), width)
    return (noise - noise.mean()) / noise.std()


def make_tile(rng: np.random.Generator) -> tuple[np.ndarray, float, float]:
    """The bands, the share of forest, and the mean height."""
    forest = smooth_noise(rng, 2.5) > rng.uniform(-1.5, 1.5)
    light = rng.uniform(0.7, 1.3) * (1 + 0.1 * smooth_noise(rng, 1))
    reflectance = np.where(forest, FOREST[:, None, None], SOIL[:, None, None]) * light
    height = rng.uniform(100, 2000) + 40 * smooth_noise(rng, 4)
    bands = np.concatenate([rng.normal(reflectance, 60), height[None]]).astype(np.int16)
    if rng.random() < 0.1:
        bands[:, np.tri(SIDE, k=-SIDE // 2, dtype=bool)] = NO_DATA
    return bands, forest.mean(), height.mean()


def write_tiles(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    (folder / "tiles").mkdir(parents=True)
    with open(folder / "targets.csv", "w", newline="") as stream:
        table = csv.writer(stream)
        table.writerow(["tile", "forest", "height"])
        for index in range(count):
            bands, forest, height = make_tile(rng)
            path = folder / "tiles" / f"{index}.tif"
            tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="separate", extratags=TAGS)
            table.writerow([path.name, f"{forest:.3f}", f"{height:.0f}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=600)
    args = parser.parse_args()
    write_tiles(args.folder, args.count)

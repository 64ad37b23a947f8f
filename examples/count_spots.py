"""An ordinary scikit-image program, which knows nothing of fastconv. Compare:

python examples/count_spots.py
fastconv run --profile examples/count_spots.py
"""

import time

import numpy as np
from scipy import ndimage
from skimage import data, filters, morphology

image = np.tile(data.immunohistochemistry()[:500, :500, 2], (4, 4))
start = time.perf_counter()

clean = filters.median(image, morphology.disk(2))
darkness = morphology.black_tophat(clean, morphology.disk(10))
smooth = filters.gaussian(darkness, sigma=2)
spots = ndimage.binary_opening(smooth > filters.threshold_otsu(smooth), morphology.disk(2))
_, count = ndimage.label(spots)

print(f"{count} spots in {time.perf_counter() - start:.2f} s")

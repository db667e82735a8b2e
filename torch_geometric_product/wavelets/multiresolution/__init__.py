"""The default fit: an MMF of a Laplacian that is a multiresolution analysis."""

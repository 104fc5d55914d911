"""The run folder: a manifest, tables and Zarr stores, committed piece by piece."""

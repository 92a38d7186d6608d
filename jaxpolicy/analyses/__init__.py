"""The computations behind the attributes and methods of `Report`."""

"""The stubs of the `attnd.v1` protos, which are generated when the package is built."""

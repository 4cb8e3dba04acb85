"""Scripts for building and checking Kiln, which `./dev` and CMake run."""

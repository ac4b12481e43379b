// The program attnd. The server is in the library, so that the kernels ship once.

#include "embedded/c.h"

int main(int argc, char** argv) { return attnd_main(argc, argv); }

#include "common/version.h"

#include <string>

namespace attnd {

std::string Version() { return ATTND_VERSION; }

}  // namespace attnd

// The version of this build.

#ifndef ATTND_COMMON_VERSION_H_
#define ATTND_COMMON_VERSION_H_

#include <string>

namespace attnd {

// "0.1.0", for example.
std::string Version();

}  // namespace attnd

#endif  // ATTND_COMMON_VERSION_H_

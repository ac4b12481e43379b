#ifndef ATTND_CLIENT_CPP_ENVIRONMENT_H_
#define ATTND_CLIENT_CPP_ENVIRONMENT_H_

#include <cstdlib>
#include <string>

namespace attnd {

// A variable that is empty counts as unset.
inline std::string VariableOr(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_ENVIRONMENT_H_

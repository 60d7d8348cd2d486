// The standard headers that most of the core includes. Only -Dprecompile=true uses this.

#include <algorithm>
#include <array>
#include <atomic>
#include <boost/config.hpp>
#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

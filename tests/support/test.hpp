// The one include of a black-box test file.
#pragma once

#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/support/lane.hpp"
#include "tests/support/traffic.hpp"
#include "tests/unit/catch.hpp"

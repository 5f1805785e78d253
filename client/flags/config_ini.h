#include "client/flags/command.h"

#include "client/flags/tuned.h"

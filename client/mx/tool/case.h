/* One MLP, with its weights and its packed input in one file. */
#pragma once

#include "client/mx/expertd-mx.h"

int case_run(expertd_mx_engine *engine, const char *path, const char *output_path);

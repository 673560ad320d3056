#pragma once

// Every task, for the backends that compile them.

#include "tasks/bounds.h"
#include "tasks/bucketize.h"
#include "tasks/jagged.h"
#include "tasks/lookup.h"
#include "tasks/quantize.h"
#include "tasks/scans.h"
#include "tasks/segments.h"

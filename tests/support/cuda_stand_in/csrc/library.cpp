// The stand-in is one library. Preloaded, its functions take the place of the runtime's and of cuBLAS's. It is also
// named libcuda.so.1, so whoever opens the driver gets it too.
#include "counters.h"
#include "devices.h"
#include "streams.h"
#include "memory.h"
#include "launches.h"
#include "driver.h"
#include "cublas.h"

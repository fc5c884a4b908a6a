/* A stand-in for NVIDIA's driver: two idle H100s, with the signatures of cuda.h. FAKE_INIT makes cuInit fail. */
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned flags) {
  const char *status = getenv("FAKE_INIT");
  if (status && !strcmp(status, "crash")) abort();
  return status ? atoi(status) : 0;
}
int cuGetErrorName(int status, const char **name) {
  *name = status == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : NULL;
  return !*name;
}
int cuDriverGetVersion(int *version) { *version = 12020; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "NVIDIA H100 80GB HBM3", size); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 75 ? 9 : 0; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 80ul << 30; return 0; }
int cuDeviceCanAccessPeer(int *can, int device, int peer) { *can = device != peer; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = (void *)(1ul << 40); return 0; }
int cuCtxSetCurrent(void *context) { return context == (void *)(1ul << 40) ? 0 : 201; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = 79ul << 30; *total = 80ul << 30; return 0; }

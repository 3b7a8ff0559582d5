// A stand-in for the CUDA driver, runtime, cuBLAS, cuFFT and cuDNN: two A100s whose memory is the host's and whose
// kernels do nothing. driver.py appends every function that needs no more than to succeed, or to be counted.
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef void *Pointer;

// Read and written from Python.
long launches, triton_launches, waits, copies, replays;
// Whether Python fills in what the kernels would have computed, and whether device-side copies are left to it.
long has_values, skips_writes;

static const size_t MEMORY = 40UL << 30;
static __thread int current_device;
static Pointer capturing_stream;
static int captures;

int cudaGetDeviceCount(int *count) { *count = 2; return 0; }
int cudaGetDevice(int *device) { *device = current_device; return 0; }
int cudaSetDevice(int device) { current_device = device; return 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "stand-in A100", .major = 8, .totalGlobalMem = MEMORY, .multiProcessorCount = 108, .warpSize = 32,
      .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
      .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32, .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 166912,
      .sharedMemPerMultiprocessor = 167936, .l2CacheSize = 40 << 20, .memoryBusWidth = 5120};
  return 0;
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: *value = 1024; break;
    case cudaDevAttrMaxBlockDimZ: *value = 64; break;
    case cudaDevAttrMaxGridDimX: *value = 2147483647; break;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: *value = 65535; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = 49152; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: *value = 65536; break;
    case cudaDevAttrMultiProcessorCount: *value = 108; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = 2048; break;
    case cudaDevAttrComputeCapabilityMajor: *value = 8; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = 166912; break;
    default: *value = 1;
  }
  return 0;
}

int cuDeviceGetAttribute(int *value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *is_active) { *is_active = 1; return 0; }
int cuGetErrorString() { return 1; }

// Memory.

int cudaMalloc(Pointer *address, size_t size) {
  *address = mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *address == MAP_FAILED ? cudaErrorMemoryAllocation : 0;
}

// Some of torch's operators copy a table from the host, which a capture allows only from pinned memory.
static struct Pinned { char *start, *end; struct Pinned *next; } *pinned;

int cudaHostAlloc(Pointer *address, size_t size) {
  if (cudaMalloc(address, size)) return cudaErrorMemoryAllocation;
  struct Pinned *block = malloc(sizeof *block);
  *block = (struct Pinned){*address, (char *)*address + size, pinned};
  while (!__atomic_compare_exchange_n(&pinned, &block->next, block, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {}
  return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *found, char *address) {
  memset(found, 0, sizeof *found);
  for (struct Pinned *block = pinned; block; block = block->next)
    if (block->start <= address && address < block->end) found->type = cudaMemoryTypeHost;
  return 0;
}

int cudaMemGetInfo(size_t *available, size_t *total) { *available = *total = MEMORY; return 0; }
int cuPointerGetAttribute(Pointer *value, int attribute, Pointer address) { *value = address; return 0; }

int cudaMemcpyAsync(Pointer target, Pointer source, size_t size, enum cudaMemcpyKind kind) {
  copies++;
  if (has_values && !(skips_writes && kind == cudaMemcpyDeviceToDevice)) memmove(target, source, size);
  // Bytes of 1 read as true and as tiny finite numbers, so a program's checks of its own results all pass.
  if (!has_values && kind == cudaMemcpyDeviceToHost) memset(target, 1, size);
  return 0;
}

int cudaMemsetAsync(Pointer target, int value, size_t size) {
  launches++;
  if (has_values && !skips_writes) memset(target, value, size);
  return 0;
}

// Graphs and events. The clock counts all launches but Triton's, so a trial of a Triton kernel finds it faster.

int cudaStreamBeginCapture(Pointer stream) { capturing_stream = stream; captures++; return 0; }
int cudaStreamEndCapture(Pointer stream, Pointer *graph) { *graph = malloc(8); capturing_stream = 0; return 0; }
int cudaStreamIsCapturing(Pointer stream, int *status) { *status = stream && stream == capturing_stream; return 0; }

int cudaStreamGetCaptureInfo(Pointer stream, int *status, size_t *id) {
  if (id) *id = captures;
  return cudaStreamIsCapturing(stream, status);
}

int cudaStreamSynchronize(Pointer stream) {
  waits++;
  return stream && stream == capturing_stream ? cudaErrorStreamCaptureUnsupported : 0;
}

int cudaGraphGetNodes(Pointer graph, Pointer nodes, size_t *count) { *count = 1; return 0; }
int cudaGraphLaunch() { replays++; return 0; }
int cudaEventRecord(long *event) { *event = launches - triton_launches; return 0; }
int cudaEventRecordWithFlags(long *event) { return cudaEventRecord(event); }
int cudaEventElapsedTime(float *milliseconds, long *start, long *end) { *milliseconds = 20 + *end - *start; return 0; }

// Kernels and libraries.

int cudaFuncGetAttributes(struct cudaFuncAttributes *found) {
  *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 80, .binaryVersion = 80};
  return 0;
}

int cuFuncGetAttribute(int *value, int attribute) {
  enum { MAX_THREADS = 0, REGISTERS = 4 };
  *value = attribute == MAX_THREADS ? 1024 : attribute == REGISTERS ? 32 : 0;
  return 0;
}

static int one_algorithm(int *count, Pointer description, size_t size) {
  *count = 1;
  memset(description, 0, size);
  return 0;
}

/* The one seam for absent hardware: libcuda.so.1 and libnvidia-ml.so.1 under the real bindings.
 *
 * FAKE_GPUS         one letter a device, which is its model; default "A"
 * FAKE_CUDA         the newest CUDA that the driver runs; default 13000
 * FAKE_DRIVER_MODEL 0 WDDM, 1 TCC, 2 MCDM; unset, the query is unsupported, as on Linux
 * FAKE_MIG          device 0 is split: one digit a compute instance, which is its GPU instance
 * FAKE_COMPUTE_MODE 2 prohibited, 3 exclusive process
 * FAKE_UNIFIED      NVML has no memory figure
 * FAKE_FAULT        the error that a kernel leaves behind; default 700
 * FAKE_NO_POOLS     creating a pool runs out of memory
 * FAKE_STATE        a folder where each process keeps how much device memory it holds
 *
 * Pools reserve real address space, twice the device's memory, as the real driver's do, and so does
 * each allocation. -DCOMPAT=N builds a forward-compatibility libcuda, whose cuInit returns N.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#define GIB (1ULL << 30)
#define TOTAL (80 * GIB)
enum { OK = 0, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, UNAVAILABLE = 46, INVALID_CONTEXT = 201 };
enum { ILLEGAL = 700, CAPTURING = 900 };
#define ALSO_V2(name) extern __typeof__(name) name##_v2 __attribute__((alias(#name)));
#define INITIALISED if (!initialised) return NOT_INITIALIZED
#define IN_CONTEXT INITIALISED; if (!current) return INVALID_CONTEXT; if (poisoned) return poisoned

typedef unsigned long long u64;
typedef struct { void *at; size_t size; } Window;
typedef struct { unsigned pid; u64 used; unsigned gpu, compute; } Process;

static int initialised, active, poisoned, will_poison, capturing;
static __thread void *current, *pushed;
static size_t held, pool_used, pool_reserved;
static pthread_mutex_t holding = PTHREAD_MUTEX_INITIALIZER; /* copies allocate at once */
static void *default_pool, *graph_pool;

static const char *setting(const char *name, const char *otherwise) {
    return getenv(name) ? getenv(name) : otherwise;
}
static const char *models(void) { return setting("FAKE_GPUS", "A"); }

static void *reserve(size_t size) {
    void *at = mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return at == MAP_FAILED ? 0 : at;
}
static int reserve_once(void **window) {
    return *window || (*window = reserve(2 * TOTAL)) ? OK : OUT_OF_MEMORY;
}

static void hold(long long change) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", getenv("FAKE_STATE"), getpid());
    pthread_mutex_lock(&holding);
    FILE *file = fopen(path, "w");
    fprintf(file, "%zu", held += change);
    fclose(file);
    pthread_mutex_unlock(&holding);
}
static u64 free_memory(Process *rows, unsigned *count) {
    u64 left = TOTAL, used;
    DIR *folder = opendir(getenv("FAKE_STATE"));
    for (struct dirent *entry; (entry = readdir(folder));) {
        char path[4096];
        int pid = atoi(entry->d_name);
        if (!pid || kill(pid, 0)) continue;
        snprintf(path, sizeof path, "%s/%d", getenv("FAKE_STATE"), pid);
        FILE *file = fopen(path, "r");
        if (fscanf(file, "%llu", &used) == 1) {
            left -= used;
            if (rows) rows[(*count)++] = (Process){pid, used};
        }
        fclose(file);
    }
    closedir(folder);
    return left;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, u64 flags, int *status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
    if (status) *status = !*function;
    return OK;
}
int cuGetErrorName(int code, const char **name) {
    *name = code == ILLEGAL         ? "CUDA_ERROR_ILLEGAL_ADDRESS"
            : code == CAPTURING     ? "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"
            : code == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
            : code == UNAVAILABLE   ? "CUDA_ERROR_DEVICE_UNAVAILABLE"
                                    : 0;
    return !*name;
}
int cuDriverGetVersion(int *version) {
    *version = atoi(setting("FAKE_CUDA", "13000"));
#ifdef COMPAT
    *version = 13000;
#endif
    return OK;
}
int cuInit(unsigned flags) {
#ifdef COMPAT
    if (COMPAT) return COMPAT;
#endif
    if (!initialised++) {
        reserve(12 * GIB);
        for (int n = 0; n < 30; n++) (void)!dup(2);
    }
    return OK;
}
int cuDeviceGetCount(int *count) { INITIALISED; *count = strlen(models()); return OK; }
int cuDeviceGet(int *device, int ordinal) { INITIALISED; *device = ordinal; return OK; }
int cuDeviceTotalMem(size_t *size, int device) { *size = TOTAL; return OK; }
int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "Fake %c", models()[device]);
    return OK;
}
/* Among unlike devices CUDA's order is not NVML's: here it is the reverse. */
int cuDeviceGetUuid(char *uuid, int device) {
    memset(uuid, 0, 16);
    uuid[0] = strlen(models()) - 1 - device;
    return OK;
}
int cuDevicePrimaryCtxRetain(void **context, int device) {
    if (!active && atoi(setting("FAKE_COMPUTE_MODE", "0")) == 3 &&
        flock(open(getenv("FAKE_STATE"), O_RDONLY), LOCK_EX | LOCK_NB))
        return UNAVAILABLE;
    *context = &active, active++;
    return OK;
}
int cuDevicePrimaryCtxRelease(int device) { active--; return OK; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is) { *is = active && !device; return OK; }
int cuCtxGetCurrent(void **context) { INITIALISED; *context = current; return OK; }
int cuCtxSetCurrent(void *context) { current = context; return OK; }
int cuCtxPushCurrent(void *context) { pushed = current; current = context; return OK; }
int cuCtxPopCurrent(void **context) { *context = current; current = pushed; return OK; }
int cuCtxGetDevice(int *device) { IN_CONTEXT; *device = 0; return OK; }
int cuCtxSynchronize(void) { poisoned |= will_poison; IN_CONTEXT; return capturing ? CAPTURING : OK; }
int cuStreamCreate(void **stream) { IN_CONTEXT; *stream = &capturing; return OK; }
int cuStreamBeginCapture(void) { IN_CONTEXT; capturing = 1; return OK; }
int cuStreamDestroy(void) { IN_CONTEXT; capturing = 0; return OK; }

static int memory_queries;
int fakeMemoryQueries(void) { return memory_queries; }
/* Physical memory, which takes no address space. */
int cuMemCreate(u64 *handle, size_t size) {
    if (size > free_memory(0, 0)) return OUT_OF_MEMORY;
    hold(*handle = size);
    return OK;
}
int cuMemGetInfo(size_t *left, size_t *total) {
    IN_CONTEXT;
    memory_queries++;
    if (getenv("FAKE_BUSY")) usleep(100000); /* as while another process makes a context */
    *left = free_memory(0, 0), *total = TOTAL;
    return OK;
}
int cuMemAlloc(Window **pointer, size_t size) {
    IN_CONTEXT;
    if (capturing) return CAPTURING;
    if (size > free_memory(0, 0)) return OUT_OF_MEMORY;
    *(*pointer = malloc(sizeof **pointer)) = (Window){reserve(size), size};
    hold(size);
    return OK;
}
int cuMemFree(Window *pointer) {
    IN_CONTEXT;
    hold(-pointer->size);
    munmap(pointer->at, pointer->size);
    free(pointer);
    return OK;
}
int cuMemAddressReserve(void **at, size_t size) { return (*at = reserve(size)) ? OK : OUT_OF_MEMORY; }
int cuMemAddressFree(void *at, size_t size) { return munmap(at, size); }

int cuMemPoolCreate(Window **pool, const char *properties) {
    size_t cap = *(size_t *)(properties + 24), size = cap ? 64 << 20 : 2 * TOTAL;
    void *at = getenv("FAKE_NO_POOLS") ? 0 : reserve(size);
    if (!at) return OUT_OF_MEMORY;
    *(*pool = malloc(sizeof **pool)) = (Window){at, size};
    return OK;
}
int cuMemPoolDestroy(Window *pool) { munmap(pool->at, pool->size); free(pool); return OK; }
int cuDeviceGetDefaultMemPool(void **pool, int device) { return reserve_once(&default_pool); }
int cuMemPoolGetAttribute(void *pool, int which, u64 *value) {
    *value = which == 5 ? pool_reserved : pool_used;
    return OK;
}
/* The default pool caches all that is freed. */
int cuMemAllocAsync(size_t *pointer, size_t size) {
    IN_CONTEXT;
    if ((pool_used += *pointer = size) > pool_reserved) hold(pool_used - pool_reserved), pool_reserved = pool_used;
    return reserve_once(&default_pool);
}
int cuMemFreeAsync(size_t pointer) { pool_used -= pointer; return OK; }
int cuGraphCreate(void **graph, unsigned flags) { return OK; }
int cuGraphDestroy(void *graph) { return OK; }
int cuGraphAddMemAllocNode(void) { return reserve_once(&graph_pool); }

int cuModuleLoadData(void **module, const void *image) { IN_CONTEXT; *module = &held; return OK; }
int cuModuleGetFunction(void **function) { IN_CONTEXT; *function = &held; return OK; }
/* The only kernel of the scenarios writes to an illegal address. */
int cuLaunchKernel(void) { IN_CONTEXT; will_poison = atoi(setting("FAKE_FAULT", "700")); return OK; }

ALSO_V2(cuDeviceTotalMem) ALSO_V2(cuDeviceGetUuid) ALSO_V2(cuDevicePrimaryCtxRelease)
ALSO_V2(cuCtxPushCurrent) ALSO_V2(cuCtxPopCurrent) ALSO_V2(cuMemGetInfo) ALSO_V2(cuMemAlloc)
ALSO_V2(cuMemFree) ALSO_V2(cuStreamBeginCapture) ALSO_V2(cuStreamDestroy)

static char coredump_file[1024];
int cuCoredumpSetAttributeGlobal(int which, char *value, size_t *size) {
    snprintf(coredump_file, sizeof coredump_file, "%.*s", (int)*size, value);
    return usleep(100);
}
int cuCoredumpGetAttributeGlobal(int which, char *value, size_t *size) {
    strcpy(value, coredump_file);
    return OK;
}

/* NVML. A handle is the device's index plus 1, or plus 101 for a MIG instance. */
enum { NOT_SUPPORTED = 3, NOT_FOUND = 6 };
int nvmlInit_v2(void) { return OK; }
int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *version) {
    int cuda = atoi(setting("FAKE_CUDA", "13000"));
    strcpy(version, cuda < 12080 ? "550.1" : cuda < 13000 ? "570.1" : "580.1");
    return OK;
}
int nvmlSystemGetCudaDriverVersion(int *version) { return cuDriverGetVersion(version); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = strlen(models()); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return OK; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) { *handle = 1; return OK; }
int nvmlDeviceGetUUID(long handle, char *uuid) {
    sprintf(uuid, "%s-%02lx000000-0000-0000-0000-000000000000", handle > 100 ? "MIG" : "GPU", (handle - 1) % 100);
    return OK;
}
int nvmlDeviceGetName(long handle, char *name, unsigned size) {
    return cuDeviceGetName(name, size, handle > 100 ? 0 : handle - 1);
}
int nvmlDeviceGetMemoryInfo(long handle, u64 *memory) {
    if (getenv("FAKE_UNIFIED")) return NOT_SUPPORTED;
    memory[0] = TOTAL, memory[1] = free_memory(0, 0), memory[2] = TOTAL - memory[1];
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, Process *rows) {
    *count = 0;
    free_memory(rows, count);
    return OK;
}
int nvmlDeviceGetDriverModel(long handle, int *now, int *pending) {
    *now = *pending = atoi(setting("FAKE_DRIVER_MODEL", "0"));
    return getenv("FAKE_DRIVER_MODEL") ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetDriverModel_v2(long handle, int *now, int *pending) {
    return nvmlDeviceGetDriverModel(handle, now, pending);
}
int nvmlDeviceGetComputeMode(long handle, int *mode) {
    *mode = atoi(setting("FAKE_COMPUTE_MODE", "0"));
    return OK;
}
int nvmlDeviceGetMigMode(long handle, unsigned *now, unsigned *pending) {
    *now = *pending = handle == 1 && getenv("FAKE_MIG");
    return OK;
}
int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned index, long *instance) {
    *instance = index + 101;
    return index < strlen(getenv("FAKE_MIG")) ? OK : NOT_FOUND;
}
int nvmlDeviceGetGpuInstanceId(long instance, unsigned *id) {
    *id = getenv("FAKE_MIG")[instance - 101] - '0';
    return OK;
}

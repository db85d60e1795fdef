// A stand-in for libcuda on host memory. It is no GPU, and proves nothing about one.
//
// It is compiled against the real cuda.h, and is stricter than a driver: the CPU cannot touch its
// device addresses, streams run late on threads, and a broken rule aborts the process.
// Files in $STAND_IN steer it: `hold` pauses the streams, `spoil` wrecks the context at the next
// operation, one named after a call makes that fail once, and a few more are found by `exists`.
// It appends what it did to `log`. With `free-copies`, streams do nothing and take no time: steer
// that after attaching, since a probe needs its bytes. Workers are the processes without $STAND_IN.
#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#define RULE(holds) if (!(holds)) { fprintf(stderr, "stand-in: broken: %s\n", #holds); abort(); }
#define CALL RULE(initialized); if (unlink(file(__func__).c_str()) == 0) return CUDA_ERROR_UNKNOWN
#define IN_CONTEXT CALL; RULE(!current.empty() && holds[current.back()] > 0); \
    if (spoilt) return CUDA_ERROR_ILLEGAL_ADDRESS
#define LOCKED std::lock_guard<std::recursive_mutex> guard(lock)
#define OK CUDA_SUCCESS

struct Range { size_t size; char *real; int fd, gpu; };
using Ranges = std::map<size_t, Range>;
struct Handle { int pid, fd, gpu; size_t size; };
struct CUstream_st { std::deque<std::function<void()>> work; std::atomic<long> queued, done; };
struct CUevent_st { CUstream stream; long position; };

static std::recursive_mutex lock;
static Ranges &device = *new Ranges, &pinned = *new Ranges;
static std::atomic<int> holds[8], spoilt, initialized;
static thread_local std::vector<int> current;

static std::string file(const char *name) {
    return std::string(getenv("STAND_IN") ? getenv("STAND_IN") : "/nonexistent") + "/" + name;
}
static bool exists(const char *name) { return access(file(name).c_str(), F_OK) == 0; }
static CUresult note(const char *what) {
    if (exists("free-copies")) return OK;
    if (FILE *log = fopen(file("log").c_str(), "a")) { fprintf(log, "%s\n", what); fclose(log); }
    return OK;
}
// Where bytes really lie, or null unless one range has them all.
static char *within(Ranges &ranges, size_t address, size_t size) {
    LOCKED;
    auto after = ranges.upper_bound(address);
    if (after == ranges.begin()) return nullptr;
    auto &[start, range] = *--after;
    return address + size <= start + range.size ? range.real + (address - start) : nullptr;
}
static char *map(size_t size, int protection, int fd = -1) {
    int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    return (char *)mmap(nullptr, size, protection, flags, fd, 0);
}
static size_t allocate(size_t size, int fd) {
    LOCKED;
    size_t address = (size_t)map(size, PROT_NONE);
    device[address] = {size, map(size, PROT_READ | PROT_WRITE, fd), -1, current.back()};
    return address;
}
static CUresult reach(CUevent_st mark) {
    while (mark.stream && mark.stream->done < mark.position) usleep(100);
    return spoilt ? CUDA_ERROR_ILLEGAL_ADDRESS : OK;
}
// Streams that have no work cost no thread.
static CUresult run_later(CUstream stream, std::function<void()> work) {
    RULE(stream);  // the default stream waits for others
    if (exists("free-copies")) return OK;
    LOCKED;
    stream->work.push_back(work);
    stream->queued++;
    if (stream->work.size() == 1) std::thread([stream] {
        for (bool more = true; more;) {
            do usleep(rand() % 400); while (exists("hold"));
            if (exists("spoil")) spoilt = 1;
            std::function<void()> next;
            { LOCKED; next = stream->work.front(); }
            if (!spoilt) next();
            LOCKED;
            stream->work.pop_front();
            stream->done++;
            more = !stream->work.empty();
        }
    }).detach();
    return OK;
}
static CUresult copy(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, CUstream s) {
    if (exists("free-copies")) return OK;
    std::vector<std::array<size_t, 3>> runs;
    for (size_t i = count; i--;) runs.push_back({to[i], from[i], sizes[i]});  // in no set order
    return run_later(s, [runs] {
        for (auto [to, from, size] : runs) {
            bool up = within(device, to, size);
            char *target = within(up ? device : pinned, to, size);
            char *source = within(up ? pinned : device, from, size);
            RULE(size && target && source);
            memcpy(target, source, size);
        }
    });
}
// What kernel.py does, for the launch's own grid.
static void run_plan(std::array<long, 5> arguments, long steps, long tiles) {
    auto [table, rows, key_length, width, to_pool] = arguments;
    long *words = (long *)within(device, table, 8 * (17 * rows + steps / rows * key_length));
    RULE(words);
    if (exists("bad-kernel")) return;
    for (long step = 0; step < steps; step++) {
        long *row = words + step % rows * 17, *key = words + 17 * rows + step / rows * key_length;
        long runs = row[5] * row[8] * row[11] * row[14], size = row[4];
        RULE(runs * size <= tiles * 1024 * width);
        for (long run = 0; run < runs; run++) {
            long worker = row[0] + key[1 + row[2]] * row[1], slot = key[0] + row[3], rest = run;
            for (long *loop = row + 14; loop >= row + 5; rest /= loop[0], loop -= 3)
                worker += rest % loop[0] * loop[1], slot += rest % loop[0] * loop[2];
            char *a = within(device, worker, size), *b = within(device, slot, size);
            RULE(a && b && (worker | slot | size) % width == 0);
            memcpy(to_pool ? b : a, to_pool ? a : b, size);
        }
    }
}

extern "C" {
// A worker's "device" tensors are memfds that it can touch itself. Size 0 forgets one.
void stand_in_adopt(size_t address, size_t size, int fd, int gpu) {
    LOCKED;
    if (size) device[address] = {size, (char *)address, fd, gpu}; else device.erase(address);
}

CUresult cuInit(unsigned flags) { RULE(!flags); initialized = 1; CALL; return note("init"); }
CUresult cuDriverGetVersion(int *version) { *version = 13000; return OK; }
CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : nullptr;
    return *name ? OK : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuDeviceGetCount(int *count) {
    CALL;
    *count = exists("one-gpu") ? 1 : exists("eight-gpus") || !getenv("STAND_IN") ? 8 : 2;
    return OK;
}
// Daemons number each pair of GPUs the other way round.
CUresult cuDeviceGet(CUdevice *gpu, int n) { CALL; *gpu = getenv("STAND_IN") ? n ^ 1 : n; return OK; }
CUresult cuDeviceGetName(char *name, int size, CUdevice) { snprintf(name, size, "Stand-in"); return OK; }
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice gpu) { memset(uuid, 0x11 * gpu, 16); return OK; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute what, CUdevice gpu) {
    *value = what == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
           : what == CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID ? (exists("two-nodes") ? gpu % 2 : -1)
           : what == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
    return OK;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice gpu) {
    CALL;
    *context = (CUcontext)(holds + gpu);
    return holds[gpu]++ ? OK : note("context");
}
CUresult cuDevicePrimaryCtxRelease(CUdevice gpu) {
    RULE(holds[gpu] > 0);
    return --holds[gpu] ? OK : note("no-context");
}
CUresult cuCtxPushCurrent(CUcontext c) { current.push_back((std::atomic<int> *)c - holds); return OK; }
CUresult cuCtxPopCurrent(CUcontext *) { RULE(!current.empty()); current.pop_back(); return OK; }

CUresult cuMemAlloc(CUdeviceptr *to, size_t size) { IN_CONTEXT; *to = allocate(size, -1); return OK; }
CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    IN_CONTEXT; LOCKED;
    if (!within(device, address, 1)) return CUDA_ERROR_NOT_FOUND;
    auto found = --device.upper_bound(address);
    *start = found->first, *size = found->second.size;
    return OK;
}
CUresult cuMemHostAlloc(void **address, size_t size, unsigned) {
    IN_CONTEXT; LOCKED;
    *address = map(size, PROT_READ | PROT_WRITE);
    pinned[(size_t)*address] = {size, (char *)*address};
    return OK;
}
CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) {
    IN_CONTEXT;
    while (exists("hold-pinning")) usleep(1000);
    LOCKED;
    RULE(flags == CU_MEMHOSTREGISTER_PORTABLE && !within(pinned, (size_t)address, 1));
    pinned[(size_t)address] = {size, (char *)address};
    return note("register");
}
CUresult cuMemHostUnregister(void *p) { IN_CONTEXT; LOCKED; RULE(pinned.erase((size_t)p)); return OK; }

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    IN_CONTEXT; LOCKED;
    RULE(device.count(address));
    Range range = device[address];
    *(Handle *)handle = {getpid(), range.fd, range.gpu, range.size};
    return OK;
}
CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle bytes, unsigned flags) {
    IN_CONTEXT;
    Handle handle = *(Handle *)&bytes;
    if (handle.pid <= 0) return CUDA_ERROR_INVALID_VALUE;
    RULE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && handle.gpu == current.back());
    auto path = "/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.fd);
    int fd = exists("other-memory") ? -1 : open(path.c_str(), O_RDWR);
    *address = allocate(handle.size, fd);
    close(fd);
    return note("open");
}
CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    IN_CONTEXT; LOCKED;
    RULE(device.count(address));
    munmap(device[address].real, device[address].size);
    device.erase(address);
    return note("close");
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT; RULE(flags == CU_STREAM_NON_BLOCKING);
    *stream = new CUstream_st();
    return OK;
}
CUresult cuStreamSynchronize(CUstream s) { IN_CONTEXT; note("drain"); return reach({s, s->queued}); }
CUresult cuStreamWaitEvent(CUstream s, CUevent event, unsigned) {
    IN_CONTEXT;
    return run_later(s, [mark = *event] { reach(mark); });
}
CUresult cuEventCreate(CUevent *event, unsigned) { IN_CONTEXT; *event = new CUevent_st(); return OK; }
CUresult cuEventRecord(CUevent event, CUstream s) { IN_CONTEXT; *event = {s, s->queued}; return OK; }
CUresult cuEventSynchronize(CUevent event) { IN_CONTEXT; note("wait"); return reach(*event); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream s) {
    IN_CONTEXT;
    return copy(&to, &from, &size, 1, s);
}
#undef cuMemcpyBatchAsync
#define BATCH CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, \
    CUmemcpyAttributes *attributes, size_t *starts, size_t sets
static CUresult batch(BATCH, CUstream s) {
    RULE(sets == 1 && starts[0] == 0 && count > 0);
    RULE(attributes->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
    RULE(attributes->flags == CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE);
    return exists("no-batches") ? CUDA_ERROR_NOT_SUPPORTED : copy(to, from, sizes, count, s);
}
CUresult cuMemcpyBatchAsync_v2(BATCH, CUstream s) {
    IN_CONTEXT; note("batch-13.0");
    return batch(to, from, sizes, count, attributes, starts, sets, s);
}
CUresult stand_in_batch_12(BATCH, size_t *failed, CUstream s) asm("cuMemcpyBatchAsync");
CUresult stand_in_batch_12(BATCH, size_t *failed, CUstream s) {
    IN_CONTEXT; note("batch-12.8");
    *failed = SIZE_MAX;
    return batch(to, from, sizes, count, attributes, starts, sets, s);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT; RULE(memcmp(image, "\177ELF", 4) == 0);
    *module = (CUmodule)holds;
    return OK;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT; RULE(module == (CUmodule)holds && strcmp(name, "run_plan") == 0);
    *function = (CUfunction)run_plan;
    return OK;
}
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned by, unsigned bz, unsigned shared, CUstream s, void **given, void **extra) {
    IN_CONTEXT;
    RULE(function == (CUfunction)run_plan && x && y && y < 65536 && z == 1);
    RULE(threads == 128 && by == 1 && bz == 1 && !shared && !extra);
    RULE(!*(long *)given[5] && !*(long *)given[6]);  // Triton's own
    std::array<long, 5> arguments;
    for (int i = 0; i < 5; i++) arguments[i] = *(long *)given[i];
    return run_later(s, [=] { run_plan(arguments, x, y); });
}
}

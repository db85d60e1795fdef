// A stand-in for libcuda on host memory. It is no GPU, and proves nothing about one.
//
// It is compiled against the real cuda.h, and is stricter than a driver: the CPU cannot touch its
// device addresses, streams run late on threads, and a broken rule aborts the process.
// Files in $STAND_IN steer it: `hold` pauses the streams, `spoil` wrecks the context at the next
// operation, one named after a call makes that fail once, and a few more are found by `exists`.
// It appends what it did to `log`. With `free-copies`, streams do nothing and take no time: steer
// that after attaching, since a probe needs its bytes. Workers are the processes without $STAND_IN.
// Processes with one $STAND_IN_MEMORY share a device of limited size: see `free_bytes`.
#include <cuda.h>
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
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
struct Handle { int pid, fd, gpu; size_t size; uid_t user; };
struct Physical { int fd, gpu, references; size_t size; bool exportable, own; };
struct Mapping { size_t size; CUmemGenericAllocationHandle handle; };
struct CUstream_st { std::deque<std::function<void()>> work; std::atomic<long> queued, done; };
struct CUevent_st { CUstream stream; long position; };

static std::recursive_mutex lock;
static Ranges &device = *new Ranges, &pinned = *new Ranges, &reserved = *new Ranges;
static auto &physical = *new std::map<CUmemGenericAllocationHandle, Physical>;
static auto &mapped = *new std::map<size_t, Mapping>;
static const size_t GRANULE = 2 << 20, CONTEXT_BYTES = 500 << 20;
static long used;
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
static bool is_daemon() { return getenv("STAND_IN"); }
static long number_in(std::string path) {
    long number = 0;
    if (FILE *text = fopen(path.c_str(), "r")) { fscanf(text, "%ld", &number); fclose(text); }
    return number;
}
// The folder has the device's `size`, and under each live process's id what that has taken.
static long free_bytes() {
    const char *folder = getenv("STAND_IN_MEMORY");
    if (!folder) return 80L << 30;
    long left = number_in(folder + std::string("/size"));
    DIR *listing = opendir(folder);
    while (dirent *entry = listing ? readdir(listing) : nullptr)
        if (int pid = atoi(entry->d_name); pid > 0 && (kill(pid, 0) == 0 || errno == EPERM))
            left -= number_in(folder + std::string("/") + entry->d_name);
    if (listing) closedir(listing);
    return left;
}
// False if they do not fit. `history` gets what is free after each change.
static bool take(long bytes) {
    LOCKED;
    const char *folder = getenv("STAND_IN_MEMORY");
    if (!folder) return true;
    if (bytes > 0 && bytes > free_bytes()) return false;
    int own = open((folder + ("/" + std::to_string(getpid()))).c_str(), O_WRONLY | O_CREAT, 0644);
    if (lseek(own, 0, SEEK_END) == 0) used = 0;
    lseek(own, 0, SEEK_SET);
    dprintf(own, "%20ld", used += bytes);
    close(own);
    int history = open((folder + std::string("/history")).c_str(), O_WRONLY | O_APPEND);
    dprintf(history, "%ld\n", free_bytes());
    close(history);
    return true;
}
#define TAKE(bytes) if (!take(bytes)) return CUDA_ERROR_OUT_OF_MEMORY
static void hang_if_told() { while (exists("hold-closing")) usleep(1000); }
// Where bytes really lie, or null unless one range has them all.
static char *within(Ranges &ranges, size_t address, size_t size) {
    LOCKED;
    auto after = ranges.upper_bound(address);
    if (after == ranges.begin()) return nullptr;
    auto &[start, range] = *--after;
    return address + size <= start + range.size ? range.real + (address - start) : nullptr;
}
// The same for a kernel, which may run on from one mapping into the next.
static char *across(size_t address, size_t size) {
    char *first = within(device, address, 1), *last = within(device, address + size - 1, 1);
    return first && last == first + size - 1 ? first : nullptr;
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
            char *a = across(worker, size), *b = within(device, slot, size);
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
// For a worker that has no torch: a GPU's UUID, and the handle of a memfd there.
void stand_in_export(size_t size, int fd, int gpu, char *uuid, Handle *handle) {
    memset(uuid, 0x11 * gpu, 16);
    *handle = {getpid(), fd, gpu, size, geteuid()};
}
// For the stand-in for torch's allocator.
long stand_in_free_bytes() { return free_bytes(); }
int stand_in_take(long bytes) { return take(bytes); }
// How many handles, mappings and reservations this process has.
long stand_in_vmm_objects() { LOCKED; return physical.size() + mapped.size() + reserved.size(); }

CUresult cuInit(unsigned flags) { RULE(!flags); initialized = 1; CALL; return note("init"); }
CUresult cuDriverGetVersion(int *version) { *version = exists("cuda-12") ? 12000 : 13000; return OK; }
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
    LOCKED;
    if (is_daemon() && !holds[gpu]) TAKE(CONTEXT_BYTES);
    *context = (CUcontext)(holds + gpu);
    return holds[gpu]++ ? OK : note("context");
}
CUresult cuDevicePrimaryCtxRelease(CUdevice gpu) {
    LOCKED; RULE(holds[gpu] > 0);
    if (--holds[gpu]) return OK;
    if (is_daemon()) take(-CONTEXT_BYTES);
    return note("no-context");
}
CUresult cuCtxPushCurrent(CUcontext c) { current.push_back((std::atomic<int> *)c - holds); return OK; }
CUresult cuCtxPopCurrent(CUcontext *) { RULE(!current.empty()); current.pop_back(); return OK; }

CUresult cuMemAlloc(CUdeviceptr *to, size_t size) {
    IN_CONTEXT; RULE(size); TAKE(size);
    *to = allocate(size, -1);
    return OK;
}
CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT; LOCKED; RULE(device.count(address) && !mapped.count(address));
    take(-device[address].size);
    munmap(device[address].real, device[address].size);
    device.erase(address);
    return OK;
}
CUresult cuMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT;
    *free = std::max(free_bytes(), 0L), *total = 80L << 30;
    return OK;
}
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
    if (exists("costly-pinning")) TAKE(size);
    pinned[(size_t)address] = {size, (char *)address};
    return note("register");
}
CUresult cuMemHostUnregister(void *p) { IN_CONTEXT; LOCKED; RULE(pinned.erase((size_t)p)); return OK; }

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    IN_CONTEXT; LOCKED;
    RULE(device.count(address));
    if (mapped.count(address)) return CUDA_ERROR_INVALID_VALUE;
    Range range = device[address];
    *(Handle *)handle = {getpid(), range.fd, range.gpu, range.size, geteuid()};
    return OK;
}
CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle bytes, unsigned flags) {
    IN_CONTEXT;
    Handle handle = *(Handle *)&bytes;
    // NVIDIA's kernel driver compares the users, and makes no exception for root.
    if (handle.pid <= 0 || handle.user != geteuid()) return CUDA_ERROR_INVALID_VALUE;
    RULE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && handle.gpu == current.back());
    auto path = "/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.fd);
    int fd = exists("other-memory") ? -1 : open(path.c_str(), O_RDWR);
    *address = allocate(handle.size, fd);
    close(fd);
    return note("open");
}
CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    IN_CONTEXT; hang_if_told(); LOCKED;
    RULE(device.count(address));
    munmap(device[address].real, device[address].size);
    device.erase(address);
    return note("close");
}

// Physical memory is a memfd, whose name has its GPU. A worker's CPU may touch what it has mapped.
static CUmemGenericAllocationHandle new_handle(Physical memory) {
    static CUmemGenericAllocationHandle last;
    physical[++last] = memory;
    return last;
}
static void drop(CUmemGenericAllocationHandle handle) {
    Physical memory = physical[handle];
    if (memory.references) return;
    for (auto [_, mapping] : mapped) if (mapping.handle == handle) return;
    if (memory.own) take(-memory.size);
    close(memory.fd);
    physical.erase(handle);
}
static bool on_this_gpu(CUmemLocation place) {
    return place.type == CU_MEM_LOCATION_TYPE_DEVICE && place.id == current.back();
}
static bool sound(const CUmemAllocationProp *p) {
    static const decltype(p->allocFlags) none = {};
    return p->type == CU_MEM_ALLOCATION_TYPE_PINNED && on_this_gpu(p->location)
        && !p->win32HandleMetaData && !memcmp(&p->allocFlags, &none, sizeof none);
}
CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *p,
                                       CUmemAllocationGranularity_flags option) {
    IN_CONTEXT; RULE(sound(p) && option == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    *size = GRANULE;
    return OK;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *p,
                     unsigned long long flags) {
    IN_CONTEXT; LOCKED; RULE(sound(p) && size && size % GRANULE == 0 && !flags); TAKE(size);
    int fd = memfd_create(("stand-in-vmm-" + std::to_string(p->location.id)).c_str(), MFD_CLOEXEC);
    RULE(ftruncate(fd, size) == 0);
    bool exportable = p->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    *handle = new_handle({fd, p->location.id, 1, size, exportable, true});
    return OK;
}
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    IN_CONTEXT; LOCKED;
    auto after = mapped.upper_bound((size_t)address);
    if (after == mapped.begin()) return CUDA_ERROR_INVALID_VALUE;
    auto [start, mapping] = *--after;
    if ((size_t)address >= start + mapping.size) return CUDA_ERROR_INVALID_VALUE;
    physical[*handle = mapping.handle].references++;
    return OK;
}
CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType kind, unsigned long long flags) {
    IN_CONTEXT; LOCKED;
    RULE(physical.count(handle) && physical[handle].references > 0);
    RULE(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
    if (!physical[handle].exportable) return CUDA_ERROR_INVALID_VALUE;
    return (*(int *)fd = dup(physical[handle].fd)) < 0 ? CUDA_ERROR_OPERATING_SYSTEM : OK;
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *given,
                                        CUmemAllocationHandleType kind) {
    IN_CONTEXT; LOCKED;
    struct stat facts;
    int fd = (size_t)given, gpu;  // the pointer is the descriptor, and does not point at one
    RULE(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && (size_t)given < 1 << 30);
    RULE(fstat(fd, &facts) == 0);
    char name[64] = "";
    readlink(("/proc/self/fd/" + std::to_string(fd)).c_str(), name, sizeof name - 1);
    if (sscanf(name, "/memfd:stand-in-vmm-%d", &gpu) != 1) return CUDA_ERROR_INVALID_VALUE;
    *handle = new_handle({dup(fd), gpu, 1, (size_t)facts.st_size, false, false});
    return note("import");
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    IN_CONTEXT; LOCKED; RULE(physical.count(handle) && physical[handle].references-- > 0);
    drop(handle);
    return note("release");
}
CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    IN_CONTEXT; LOCKED;
    RULE(size && size % 4096 == 0 && !(alignment & (alignment - 1)) && !hint && !flags);
    // The spare granules keep reservations apart. A daemon's bytes lie in the second half.
    char *room = map(2 * (size + 2 * GRANULE), PROT_NONE);
    if (room == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = ((size_t)room / GRANULE + 1) * GRANULE + (alignment ? 0 : 4096);
    reserved[*address] = {size, room};
    return note("reserve");
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    IN_CONTEXT; LOCKED; RULE(reserved.count(address) && reserved[address].size == size);
    RULE(mapped.lower_bound(address) == mapped.lower_bound(address + size));
    munmap(reserved[address].real, 2 * (size + 2 * GRANULE));
    reserved.erase(address);
    return note("unreserve");
}
static char *real_place(size_t address) {
    return (char *)address + (is_daemon() ? (--reserved.upper_bound(address))->second.size : 0);
}
CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    IN_CONTEXT; LOCKED;
    RULE(size && (address | size) % GRANULE == 0 && !offset && !flags);
    RULE(within(reserved, address, size) && physical.count(handle));
    for (auto [start, other] : mapped) RULE(start + other.size <= address || address + size <= start);
    if (size != physical[handle].size) return CUDA_ERROR_INVALID_VALUE;
    mapped[address] = {size, handle};
    return note("map");
}
CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
    IN_CONTEXT; LOCKED;
    RULE(count == 1 && on_this_gpu(access->location));
    RULE(access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    for (size_t end = address + size; address < end; address += mapped[address].size) {
        RULE(mapped.count(address) && address + mapped[address].size <= end);
        Physical memory = physical[mapped[address].handle];
        if (memory.gpu != current.back()) return CUDA_ERROR_INVALID_DEVICE;
        char *real = real_place(address);
        mmap(real, memory.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory.fd, 0);
        device[address] = {memory.size, real, -1, memory.gpu};
    }
    return OK;
}
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    IN_CONTEXT; hang_if_told(); LOCKED; RULE(mapped.count(address) && mapped[address].size == size);
    mmap(real_place(address), size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    auto handle = mapped[address].handle;
    device.erase(address), mapped.erase(address);
    drop(handle);
    return note("unmap");
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT; RULE(flags == CU_STREAM_NON_BLOCKING);
    *stream = new CUstream_st();
    return OK;
}
// Its thread may still hold the lock, so the few bytes stay.
CUresult cuStreamDestroy(CUstream s) { IN_CONTEXT; RULE(s); return OK; }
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
// These two take host memory that is not pinned.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream s) {
    IN_CONTEXT; RULE(within(device, to, size));
    return run_later(s, [=] { memcpy(within(device, to, size), from, size); });
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream s) {
    IN_CONTEXT; RULE(within(device, from, size));
    return run_later(s, [=] { memcpy(to, within(device, from, size), size); });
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
    IN_CONTEXT;
    if (memcmp(image, "\177ELF", 4) == 0) {
        if (exists("cuda-12")) return CUDA_ERROR_INVALID_IMAGE;
    } else {
        const char *version = strstr((const char *)image, "\n.version ");
        RULE(version && strstr(version, ".entry run_plan("));
        if (exists("cuda-12") && atof(version + 10) > 8.05) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
        note("ptx");
    }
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

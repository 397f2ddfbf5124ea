// A card that exists only on the host. Work waits on its stream until something waits for it, and then runs in the
// least helpful order that CUDA allows: the newest first, and no further than the wait requires.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <unistd.h>
#include <vector>

enum Status { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_READY = 600, ILLEGAL_ADDRESS = 700 };
enum Side { PAGEABLE, PINNED, DEVICE };

struct Stream;
// The point on a stream just after the work with this number. An event holds one.
struct Mark { Stream *stream = nullptr; long number = 0; };
struct Work { long number; Mark after; std::function<void()> run; };
struct Stream { std::deque<Work> queued; long last = 0, finished = 0; bool is_blocking = false; };
struct Block { size_t size; Side side; };

struct Card {
    std::recursive_mutex lock;
    std::vector<Stream *> streams{new Stream};  // The first is the default stream.
    std::map<const char *, Block> blocks;
    std::map<std::string, long> counters;
    long numbers = 0;
};

// The libraries are called while the process starts and ends, so the card is made at its first use and never destroyed.
inline Card &card() { static Card *only = new Card; return *only; }
#define LOCKED std::lock_guard<std::recursive_mutex> guard(card().lock)
inline long &counter(const char *name) { return card().counters[name]; }

inline long setting(const char *name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }
inline size_t total_bytes() { return setting("STAND_IN_BYTES", 16L << 30); }
inline int health() { return counter("broken") ? ILLEGAL_ADDRESS : SUCCESS; }

inline Stream *stream_of(void *handle) { return (size_t)handle <= 2 ? card().streams[0] : (Stream *)handle; }
inline Mark end_of(void *handle) { return {stream_of(handle), stream_of(handle)->last}; }
inline bool is_reached(Mark mark) { return !mark.stream || mark.stream->finished >= mark.number; }

inline int create_stream(void **out, int flags) {
    LOCKED;
    counter("streams")++;
    *out = card().streams.emplace_back(new Stream{.is_blocking = !flags});
    return SUCCESS;
}

inline int enqueue(void *handle, std::function<void()> run, Mark after = {}) {
    LOCKED;
    Stream *stream = stream_of(handle), *usual = card().streams[0];
    for (Stream *other : card().streams)  // The default stream and the blocking ones wait for each other.
        if ((stream == usual ? other->is_blocking : other == usual && stream->is_blocking) && !other->queued.empty())
            stream->queued.push_back({++card().numbers, end_of(other), nullptr});
    stream->queued.push_back({stream->last = ++card().numbers, after, run});
    return health();
}

inline void run_until(Mark mark) {
    LOCKED;
    while (!is_reached(mark)) {
        Stream *newest = nullptr;
        for (Stream *stream : card().streams)
            if (!stream->queued.empty() && is_reached(stream->queued[0].after))
                if (!newest || stream->queued[0].number > newest->queued[0].number) newest = stream;
        Work work = std::move(newest->queued[0]);
        newest->queued.pop_front();
        if (work.run) work.run();
        newest->finished = work.number;
    }
}

// The host waits. A real card takes its time, and the delay lets other threads queue their work meanwhile.
inline int synchronize(Mark mark) {
    {
        LOCKED;
        counter("synchronisations")++;
        counter("most waiting") = std::max(counter("most waiting"), ++counter("waiting"));
    }
    static const long delay = setting("STAND_IN_DELAY_MICROSECONDS", 0);
    if (delay) usleep(delay);
    LOCKED;
    counter("waiting")--;
    run_until(mark);
    return health();
}

inline int run_everything() {
    LOCKED;
    for (Stream *stream : card().streams) run_until(end_of(stream));
    return health();
}

// Whose memory this is. A range that starts in a block and leaves it ends the process.
inline Side side_of(const void *address, size_t size) {
    LOCKED;
    const char *start = (const char *)address;
    auto block = card().blocks.upper_bound(start);
    if (block == card().blocks.begin()) return PAGEABLE;
    --block;
    const char *end = block->first + block->second.size;
    if (start >= end) return PAGEABLE;
    if (start + size > end) fputs("stand-in: an access passes the end of its block\n", stderr), abort();
    return block->second.side;
}

inline void check_on_device(const void *address, size_t size) {
    if (size && side_of(address, size) != DEVICE) fputs("stand-in: that is not device memory\n", stderr), abort();
}

// The driver rounds an allocation above 1 MiB up to a multiple of 2 MiB.
inline size_t taken(size_t size, Side side) { return side == DEVICE && size > 1 << 20 ? size + -size % (2 << 20) : size; }

inline int allocate(void **out, size_t size, Side side) {
    LOCKED;
    long &used = counter(side == DEVICE ? "device bytes" : "pinned bytes");
    if (side == DEVICE && used + taken(size, side) > total_bytes()) return OUT_OF_MEMORY;
    if (posix_memalign(out, 256, size)) return OUT_OF_MEMORY;
    if (side == DEVICE) memset(*out, 0x3F, size);  // In every float type these are plausible numbers, and wrong ones.
    card().blocks[(char *)*out] = {size, side};
    used += taken(size, side);
    counter("allocations")++;
    return SUCCESS;
}

// The driver lets all queued work end before it frees anything.
inline int release(void *address) {
    LOCKED;
    if (!address) return SUCCESS;
    run_everything();
    Block block = card().blocks.at((char *)address);
    counter(block.side == DEVICE ? "device bytes" : "pinned bytes") -= taken(block.size, block.side);
    card().blocks.erase((char *)address);
    free(address);
    return SUCCESS;
}

// Pinned memory is read when the copy runs. Pageable memory is read at once, and a copy into it blocks.
inline int copy(void *to, const void *from, size_t size, void *stream) {
    LOCKED;
    Side source = side_of(from, size), target = side_of(to, size);
    if (source != DEVICE) counter("uploaded bytes") += size;
    if (target != DEVICE) counter("downloaded bytes") += size;
    if (source == PAGEABLE || target == PAGEABLE) counter("pageable copies")++;
    bool is_compared = source == PINNED && size <= 4096;
    std::string before((const char *)from, source == PAGEABLE || is_compared ? size : 0);
    enqueue(stream, [=] {
        if (is_compared && memcmp(before.data(), from, size)) counter("sources changed before their copy")++;
        memmove(to, source == PAGEABLE ? before.data() : from, size);
    });
    if (target == PAGEABLE) run_until(end_of(stream));
    return health();
}

inline int create_event(Mark **out) { *out = new Mark; return SUCCESS; }
inline int record(Mark *event, void *stream) { LOCKED; *event = end_of(stream); return health(); }
template <class T> int put(T *out, T value) { *out = value; return SUCCESS; }

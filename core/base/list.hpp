// An intrusive list, on Boost's algorithms. Its containers will not do: a forked child must drop a
// list, and destroy its items, without touching their neighbours.
#pragma once

#include <boost/intrusive/circular_list_algorithms.hpp>

namespace rs::base {

// Derive from this once for each list, told apart by Tag, that an object can be on.
template <typename Tag = void>
struct ListNode {
    ListNode* previous = nullptr;
    ListNode* next = nullptr;
};

template <typename T, typename Tag = void>
class List {
    using Node = ListNode<Tag>;
    struct Traits {
        using node = Node;
        using node_ptr = Node*;
        using const_node_ptr = const Node*;
        static Node* get_next(const Node* at) { return at->next; }
        static Node* get_previous(const Node* at) { return at->previous; }
        static void set_next(Node* at, Node* to) { at->next = to; }
        static void set_previous(Node* at, Node* to) { at->previous = to; }
    };
    using Links = boost::intrusive::circular_list_algorithms<Traits>;

public:
    // The current item may be removed during a range-for.
    class Iterator {
    public:
        explicit Iterator(Node* node) : node_(node), next_(node->next) {}
        T& operator*() const { return static_cast<T&>(*node_); }
        Iterator& operator++() { return *this = Iterator(next_); }
        bool operator==(const Iterator& other) const { return node_ == other.node_; }

    private:
        Node* node_;
        Node* next_;
    };

    constexpr List() { forget(); }
    List(const List&) = delete;
    List& operator=(const List&) = delete;

    Iterator begin() { return Iterator(head_.next); }
    Iterator end() { return Iterator(&head_); }
    [[nodiscard]] bool empty() const { return head_.next == &head_; }
    T* front() { return empty() ? nullptr : static_cast<T*>(head_.next); }

    void push_back(T& item) { Links::link_before(&head_, &item); }
    // Keeps a sorted list sorted. Searches from the back.
    template <typename Less>
    void insert_sorted(T& item, Less less) {
        Node* place = head_.previous;
        while (place != &head_ && less(item, static_cast<T&>(*place))) place = place->previous;
        Links::link_after(place, &item);
    }
    T* pop_front() {
        T* item = front();
        if (item != nullptr) remove(*item);
        return item;
    }
    constexpr void forget() { head_.previous = head_.next = &head_; }

    static bool linked(const T& item) { return !Links::inited(&item); }
    // Does nothing to an item that is on no list.
    static void remove(T& item) {
        if (!linked(item)) return;
        Links::unlink(&item);
        Links::init(&item);
    }

private:
    Node head_;
};

}  // namespace rs::base
